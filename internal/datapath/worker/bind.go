package worker

import (
	"reflect"

	"golang.zx2c4.com/wireguard/conn"
)

// A bind is wireguard-go's pair of UDP sockets. It is opened once, before root is given up.
//
// It hides the concrete type, for which wireguard-go would start a route listener. That listener
// blocks in poll(2) for good, and Go 1.26 can miss a goroutine that enters a system call just as
// the world is stopped: a worker would then hang while it gives up root.
type bind struct {
	conn.Bind
	// six sends to IPv6 endpoints through the same sockets. A StdNetBind pools its destinations,
	// and copies only four bytes of an IPv6 address into one that has last held an IPv4 address.
	six   *conn.StdNetBind
	meter *meter
}

func newBind(m *meter) bind { return bind{conn.NewStdNetBind(), new(conn.StdNetBind), m} }

func (b bind) Open(port uint16) ([]conn.ReceiveFunc, uint16, error) {
	readers, port, err := b.Bind.Open(port)
	// Nothing holds the lock yet and the pools are empty, so the copy shares only the sockets.
	reflect.ValueOf(b.six).Elem().Set(reflect.ValueOf(b.Bind).Elem())
	for i, receive := range readers {
		readers[i] = b.meter.watch(receive)
	}
	return readers, port, err
}

func (b bind) Send(datagrams [][]byte, to conn.Endpoint) error {
	if to.DstIP().Is6() {
		return b.six.Send(datagrams, to)
	}
	return b.Bind.Send(datagrams, to)
}
