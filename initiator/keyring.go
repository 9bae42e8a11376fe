package initiator

import (
	"context"
	"errors"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/goiser/goiser/internal/iscsi"
)

// renewTimeout is how long a login waits for [Options.RenewCHAP]. That may be reading a file on the
// very disk that the login is to bring back.
const renewTimeout = 500 * time.Millisecond

var errRenewalStalled = errors.New("their source does not answer")

// credentialPair is what the two ends of a login prove.
type credentialPair struct{ chap, targetCHAP Credentials }

// renewal is one result of [Options.RenewCHAP].
type renewal struct {
	credentialPair
	err error
}

// keyring chooses the credentials for the logins of one path, which come one at a time. It lets the
// two ends change a secret in either order.
type keyring struct {
	options *Options
	inURL   credentialPair // Credentials in the URL override all others.
	latest  credentialPair // These are from the last call of RenewCHAP that succeeded.
	working credentialPair // Those of the last login that succeeded, or else the first ones.
	pending chan renewal   // Set while a call of RenewCHAP has not been collected.
	failure string         // The last failure to renew, which is logged once.
}

// newKeyring takes the text of a URL and what [Options.resolve] has made of it. It returns nil if the
// credentials never change.
func (o *Options) newKeyring(text string, resolved URL) *keyring {
	if o.RenewCHAP == nil {
		return nil
	}
	written, _ := ParseURL(text) // It has been parsed before.
	first := credentialPair{resolved.CHAP, resolved.TargetCHAP}
	return &keyring{options: o, inURL: credentialPair{written.CHAP, written.TargetCHAP}, latest: first, working: first}
}

// logIn tries the latest credentials, and then those that worked last. If all fail, it returns the
// error of the latest.
func (k *keyring) logIn(ctx context.Context, d dialer) (*session, error) {
	k.renew(ctx)
	var refusal error
	for _, pair := range k.candidates() {
		d.url.CHAP, d.url.TargetCHAP = pair.chap, pair.targetCHAP
		s, err := d.followRedirects(ctx)
		switch {
		case err == nil:
			if refusal != nil {
				k.options.Logger.Warn("logged in with an earlier CHAP secret, because the new one did not work; give the target the new one too",
					zap.Stringer("url", d.url), zap.String("error", refusal.Error()))
			}
			k.working = pair
			return s, nil
		case !errors.Is(err, ErrAuthentication):
			return nil, err
		case refusal == nil:
			refusal = err
		}
	}
	return nil, refusal
}

// candidates returns the credentials to try, in order. They include the mixes of old and new, since each end
// may have changed only one of its two secrets so far. None of them gives up mutual CHAP if the latest has it.
func (k *keyring) candidates() []credentialPair {
	pairs := []credentialPair{k.latest}
	for _, pair := range []credentialPair{k.working, {k.latest.chap, k.working.targetCHAP}, {k.working.chap, k.latest.targetCHAP}} {
		dropsProof := pair.targetCHAP.User == "" && k.latest.targetCHAP.User != ""
		if !slices.Contains(pairs, pair) && !dropsProof && iscsi.CheckCredentials(pair.chap, pair.targetCHAP) == nil {
			pairs = append(pairs, pair)
		}
	}
	return pairs
}

// renew brings latest up to date, or leaves it as it is and logs why.
func (k *keyring) renew(ctx context.Context) {
	got := k.ask(ctx)
	got.chap = firstCredentials(k.inURL.chap, got.chap, k.latest.chap)
	got.targetCHAP = firstCredentials(k.inURL.targetCHAP, got.targetCHAP, k.latest.targetCHAP)
	if got.err == nil {
		got.err = iscsi.CheckCredentials(got.chap, got.targetCHAP)
	}
	switch {
	case got.err == nil:
		k.latest, k.failure = got.credentialPair, ""
	case got.err.Error() != k.failure && ctx.Err() == nil:
		k.failure = got.err.Error()
		k.options.Logger.Warn("cannot renew the CHAP credentials, and goes on with those in memory", zap.String("error", k.failure))
	}
}

// ask calls RenewCHAP, or waits for an earlier call that has not returned.
func (k *keyring) ask(ctx context.Context) renewal {
	if k.pending == nil {
		pending := make(chan renewal, 1)
		k.pending = pending
		go func() {
			chap, targetCHAP, err := k.options.RenewCHAP()
			pending <- renewal{credentialPair{chap, targetCHAP}, err}
		}()
	}
	select {
	case got := <-k.pending:
		k.pending = nil
		return got
	case <-time.After(renewTimeout):
	case <-ctx.Done():
	}
	return renewal{err: errRenewalStalled}
}
