import os
import socket

import pytest

from sgl_prebuilt.serving.channel import Channel


def test_messages_sent_together_arrive_one_by_one_each_with_its_own_descriptor(tmp_path):
    ours, theirs = (Channel(end.detach()) for end in socket.socketpair())
    for name in "bd":
        (tmp_path / name).write_text(name)
    with (tmp_path / "b").open() as b, (tmp_path / "d").open() as d:
        ours.send_all([("a", None), ("b", b.fileno()), ("c", None), ("d", d.fileno()), ("e", None)])
    for name in "abcde":
        assert theirs.poll()
        message, descriptor = theirs.receive()
        assert message == name and (descriptor is not None) == (name in "bd")
        if descriptor is not None:
            with os.fdopen(descriptor) as file:
                assert file.read() == name
    assert not theirs.poll()
    ours.close()
    with pytest.raises(EOFError):
        theirs.receive()
