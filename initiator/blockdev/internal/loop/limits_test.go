package loop

import "testing"

func TestRequestSize(t *testing.T) {
	for _, c := range []struct{ buffer, block, pages, want int }{
		{256 << 10, 512, 256, 256 << 10},
		{256 << 10, 4096, 256, 128 << 10},
		{32 << 10, 4096, 256, 32 << 10},
		{256 << 10, 4096, 100, 32 << 10},
		{256 << 10, 4096, 1, 4096},
	} {
		if got := requestSize(c.buffer, c.block, c.pages); got != c.want {
			t.Errorf("%+v: got %d", c, got)
		}
	}
}
