"""Asks the STUN server at HOST, and prints the client's own address and the one that it saw."""

import socket
import sys

from aioice import stun

request = stun.Message(stun.Method.BINDING, stun.Class.REQUEST)
with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp:
    udp.settimeout(2)
    udp.connect((sys.argv[1], 3478))
    udp.send(bytes(request))
    response = stun.parse_message(udp.recv(2048))
    assert response.transaction_id == request.transaction_id
    print("%s:%d" % udp.getsockname())
    print("%s:%d" % response.attributes["XOR-MAPPED-ADDRESS"])
