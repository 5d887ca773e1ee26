"""An XMPP client, over STARTTLS. A user's password is its name.

HOST USER                 prints the messages that waited for the user
HOST USER RECIPIENT TEXT  sends one
"""

import ssl
import sys

import slixmpp

host, user, *message = sys.argv[1:]
client = slixmpp.ClientXMPP(f"{user}@localhost", user)
# The server's certificate is self-signed.
client.ssl_context.check_hostname = False
client.ssl_context.verify_mode = ssl.CERT_NONE
client.register_plugin("xep_0199")
is_done = False


async def converse(_):
    global is_done
    if message:
        client.send_message(f"{message[0]}@localhost", message[1], mtype="chat")
    else:
        client.send_presence()
    # The server handles a session's stanzas in order. What the presence has released is on its way
    # by the first answer, and has come by the second.
    for _ in range(2):
        await client["xep_0199"].send_ping("localhost")
    is_done = True
    client.disconnect()


client.add_event_handler("session_start", converse)
client.add_event_handler("message", lambda stanza: print(stanza["body"]))
client.add_event_handler("connection_failed", lambda error: sys.exit(str(error)))
client.connect((host, 5222))
client.loop.run_until_complete(client.disconnected)
sys.exit(0 if is_done else "the server ended the session")
