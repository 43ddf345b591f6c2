"""Each way in which a build can fail has a message of its own, and blocks nobody."""

from support.compilers import kill


def test_a_missing_header_a_link_error_and_a_kill_name_cause_and_remedy(kiln, watched):
    header = kiln.error(kiln.op("1", head='#include "absent.h"', compiler="system"))
    link = kiln.error(kiln.op("nowhere()", head="int nowhere();", compiler="system"))
    watched.does("before", "kill -KILL $$")
    killed = kiln.error(kiln.op("1", compiler="system"))
    phrases = {
        header: ("absent.h", "include_dirs"),
        link: ("nowhere", "list its library"),
        killed: ("lack of memory", "MAX_JOBS"),
    }
    for message in phrases:
        for other, its_phrases in phrases.items():
            assert [phrase in message for phrase in its_phrases] == [message == other] * 2, message


def test_a_killed_compiler_releases_those_who_wait_for_it(kiln, watched):
    op = kiln.op("5", compiler="system")
    watched.hold()
    clients = kiln.crowd(op, 2)
    kill(watched.wait_for(1))
    watched.release()
    for output, errors in (client.communicate() for client in clients):
        assert output == "5\n" or "lack of memory" in errors
    assert kiln.value(op) == 5
