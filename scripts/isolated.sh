#!/bin/sh
# Runs a command with a network that has only loopback. Its mounts and processes end with it.
exec unshare --net --pid --fork --kill-child --mount-proc sh -c '
python3 -c "import fcntl, socket, struct
SIOCSIFFLAGS, UP_AND_RUNNING = 0x8914, 0x41
fcntl.ioctl(s := socket.socket(), SIOCSIFFLAGS, struct.pack(\"16sH22x\", b\"lo\", UP_AND_RUNNING))" &&
"$@"' isolated "$@"
