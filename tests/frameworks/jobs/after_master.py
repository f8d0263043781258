"""Importing this waits until rank 0 listens. A OneFlow rank that comes early sleeps for 10 s."""

import os
import socket
import time

while int(os.environ.get("RANK", 0)):
    with socket.socket() as caller:
        if not caller.connect_ex(("127.0.0.1", int(os.environ["MASTER_PORT"]))):
            break
    time.sleep(0.05)
