from zmqvec.runner.spin import Contention


def test_contention_is_judged_by_the_time_since_the_last_look(tmp_path):
    contention = Contention(schedstat := tmp_path / "schedstat")
    assert not contention.look()
    for text, expected in [("900 100 5", False), ("950 150 9", True), ("1050 160 12", False), ("", False)]:
        schedstat.write_text(text)
        assert contention.look() is expected
