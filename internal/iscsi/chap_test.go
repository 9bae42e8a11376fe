package iscsi

import (
	"bytes"
	"fmt"
	"strings"
	"testing"
)

func user() Credentials { return Credentials{User: "user", Secret: "secret"} }

// The responses are from Python's hashlib.
func TestCHAPResponses(t *testing.T) {
	for algorithm, want := range map[Algorithm]string{
		MD5:     "0xcdeeb61420fa9e1b2d5b00336857b9ef",
		SHA1:    "0x2bb98255d248fba3070b7622e5d033309525d8bf",
		SHA256:  "0x51d5f35cc3e48506612bc645077b5922b2bef29a05147972e55a06ef7e9bc3b3",
		SHA3256: "0x8a638df74ac86e960162bc77a493a597554d6773c4985a09880b903432e00233",
	} {
		for _, value := range []string{"0x010203", "0X10203", "0bAQID"} {
			c, err := TakeChallenge(algorithm, new(text(t, "CHAP_I=7 CHAP_C="+value)))
			if err != nil {
				t.Fatal(err)
			}
			var answer Text
			c.Answer(user(), &answer)
			if got, _ := answer.Take(KeyCHAPResponse); got != want || !c.Verify(user(), "user", want) {
				t.Errorf("algorithm %s on %s: got %s, want %s", algorithm, value, got, want)
			}
			if c.Verify(user(), "other", want) || c.Verify(user(), "user", want[:10]) || c.Verify(user(), "user", "") {
				t.Errorf("algorithm %s took a wrong proof", algorithm)
			}
		}
	}
}

func TestChallenges(t *testing.T) {
	var sent Text
	ours := NewChallenge(SHA256, &sent)
	if echo, err := TakeChallenge(SHA256, &sent); err != nil || !echo.Reflects(ours) || NewChallenge(SHA256, &sent).Reflects(ours) {
		t.Errorf("only the same challenge is a reflection; %v", err)
	}
	for _, bad := range []string{"CHAP_I=1", "CHAP_C=0x01", "CHAP_I=256 CHAP_C=0x01", "CHAP_I=1 CHAP_C=0x", "CHAP_I=1 CHAP_C=0x" + strings.Repeat("00", 1025)} {
		if _, err := TakeChallenge(MD5, new(text(t, bad))); err == nil {
			t.Errorf("%.30s was accepted", bad)
		}
	}
}

func TestCredentials(t *testing.T) {
	if shown := fmt.Sprintf("%v %+[1]v %#[1]v %[1]q", user()); strings.Contains(shown, "secret") {
		t.Errorf("the secret shows in %s", shown)
	}
	for _, pair := range [][2]Credentials{{{User: "a"}}, {{}, user()}, {user(), user()}, {{"a\x00b", "c"}}} {
		if CheckCredentials(pair[0], pair[1]) == nil {
			t.Errorf("%q was accepted", pair)
		}
	}
}

func FuzzCHAPValue(f *testing.F) {
	for _, seed := range []string{"0x010203", "0X1", "0bAQID", "0BAQ==", "0b=", "12"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, value string) {
		parsed, ok := parseBinary(value)
		if again, _ := parseBinary(formatBinary(parsed)); ok != (len(parsed) > 0) || len(parsed) > maxCHAPValue || !bytes.Equal(again, parsed) {
			t.Fatalf("got %x, %v, which came back as %x", parsed, ok, again)
		}
	})
}
