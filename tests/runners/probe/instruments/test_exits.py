import pytest

from tests.support.scripts import Scripts
from tests.support.supervised import events


@pytest.mark.parametrize(("handler", "code"), [("pass", 0), ("raise", 3)])
def test_the_exit_code_is_logged_unless_the_script_catches_the_exit(data, handler, code):
    Scripts(data).python(
        f"""
        import pickle, sys
        from tracker.runners.probe import startup

        startup.install({str(data.new_run().path)!r}).take_rank()
        class Application:
            quit = pickle.loads(pickle.dumps(sys.exit))

        try:
            Application().quit(3)
        except SystemExit:
            {handler}
        """,
        code=code,
    )
    assert [event.code for event in events(data, "exit")] == [code]
