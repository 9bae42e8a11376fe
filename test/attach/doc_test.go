// Package attach tests iser-init's block devices: loop on this machine, and ublk in the guest.
package attach
