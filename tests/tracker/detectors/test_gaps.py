from tests.support.waiting import Scene


def test_a_rank_that_never_steps_while_others_do_is_listed_as_not_checked():
    scene = Scene(2, steps=0)

    def gaps():
        return scene.analysis.assess(scene.now).coverage.not_checked

    scene.step([1])
    assert gaps() == []  # rank 0 may be about to
    scene.step([1])
    assert gaps() == ["the weights of rank 0, where no optimizer has stepped."]
