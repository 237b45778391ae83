package wgconf

import (
	"fmt"
	"regexp"
)

const exportIt = "export a plain WireGuard file, which has [Interface] and [Peer]"

// foreignFormats are what people are handed in the place of a WireGuard file. The first match counts.
var foreignFormats = []struct{ pattern, name, cure string }{
	{`\A(PK\x03\x04|\x1f.\x08|7z..'\x1c|Rar!|.7zXZ|BZh[1-9]1AY)|\x00ustar[ \x00]`, "an archive", "unpack it, and store its .conf files"},
	{`\A(.PNG\n|.{4}\x00\x10JFIF|GIF8[79]a)`, "an image", "download the text file that its QR code stands for"},
	{`\A\{\\rtf`, "a rich text document", "save it as plain text"},
	{`(?im)^\s*\[Ticket\]`, "a ticket, or has one in it", "a ticket is a file of its own, and begins with [Ticket]"},
	{
		`(?im)^\s*(Jc|Jmin|Jmax|[SHI][1-5])\s*=|\A\s*vpn://`, "an AmneziaWG file, whose protocol WireGuard does not speak",
		exportIt + ", for a server without obfuscation",
	},
	{
		`(?m)^\s*\[(connection|wireguard|wireguard-peer\..*)\]`, "a NetworkManager profile",
		"use the file that it was imported from, or add Address to the output of wg showconf",
	},
	{
		`(?m)^\s*\[(NetDev|WireGuard|WireGuardPeer)\]`, "a systemd-networkd .netdev file",
		"add the Address of its .network file to the output of wg showconf",
	},
	{`(?m)^\s*(<ca>|client\s*$|dev\s+t(un|ap)|remote\s+\S+\s+\d)`, "an OpenVPN file", "download the provider's WireGuard file instead"},
	{`(?m)^\s*(config\s+(interface|wireguard_)|option\s+private_key)`, "an OpenWrt configuration", exportIt},
	{`(?m)^\s*/interface[ /]wireguard`, "a RouterOS script", exportIt},
	{`(?m)^\s*interface: \S+\n\s+public key: `, "the output of wg show", "add Address to the output of wg showconf"},
	{`(?i)\A\s*<(\?xml|!doctype|html|plist)`, "a web page or an XML profile", exportIt},
	{`\A\s*\{\s*"`, "JSON", exportIt},
	{`\A\s*W0ludGVyZmFjZV[\w+/=\s]*\z`, "a WireGuard file in base64", "decode it, and store the text"},
}

// foreignFormat names the format of a text that could not be read, or returns nil.
func foreignFormat(text string) error {
	const enough = 64 << 10
	for _, format := range foreignFormats {
		if regexp.MustCompile(format.pattern).MatchString(text[:min(len(text), enough)]) {
			return Problem{Reason: fmt.Sprintf("this is %s: %s", format.name, format.cure)}
		}
	}
	return nil
}
