package lab

import (
	"encoding/binary"

	"github.com/mdlayher/netlink"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// HoldTable swaps the gateway's table for an empty one that only the test can change, so that the gateway cannot
// restore its rules until release. Its link goes on carrying.
func (g *TicketGateway) HoldTable() (release func()) {
	const ownerFlag = 2 // NFT_TABLE_F_OWNER: the table belongs to the socket, and ends with it.
	var socket *netlink.Conn
	g.Must(func() (err error) {
		socket, err = netlink.Dial(unix.NETLINK_NETFILTER, nil)
		return err
	})
	attributes := netlink.NewAttributeEncoder()
	attributes.ByteOrder = binary.BigEndian
	attributes.String(unix.NFTA_TABLE_NAME, "keybridge-gateway-kbgw0")
	attributes.Uint32(unix.NFTA_TABLE_FLAGS, ownerFlag)
	encoded, err := attributes.Encode()
	require.NoError(g.t, err)
	table := append([]byte{unix.NFPROTO_INET, 0, 0, 0}, encoded...)
	subsystem := []byte{0, 0, 0, unix.NFNL_SUBSYS_NFTABLES}
	const change = unix.NFNL_SUBSYS_NFTABLES << 8
	_, err = socket.SendMessages([]netlink.Message{
		{Header: netlink.Header{Type: unix.NFNL_MSG_BATCH_BEGIN, Flags: netlink.Request}, Data: subsystem},
		{Header: netlink.Header{Type: change | unix.NFT_MSG_DELTABLE, Flags: netlink.Request}, Data: table},
		{Header: netlink.Header{Type: change | unix.NFT_MSG_NEWTABLE, Flags: netlink.Request | netlink.Acknowledge}, Data: table},
		{Header: netlink.Header{Type: unix.NFNL_MSG_BATCH_END, Flags: netlink.Request}, Data: subsystem},
	})
	require.NoError(g.t, err)
	_, err = socket.Receive()
	require.NoError(g.t, err)
	return func() { require.NoError(g.t, socket.Close()) }
}
