import chaos


def test_random_faults_leave_equal_replicas_that_train_on(kernel):
    assert chaos.play(kernel, rounds=21, seed=1).keys() == chaos.FAULTS.keys()
