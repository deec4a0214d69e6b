from gpus import SET_UP, needs_a_gpu

pytestmark = needs_a_gpu


def test_a_models_curve_goes_on_and_gathered_tensors_keep_their_numbers(cluster, capsys):
    cluster.run(SET_UP + "build(); train(2); nbddp.log(loss=torch.ones((), device=device))")
    cluster.run("""
train(4); nbddp.log(loss=torch.zeros((), device=device))
long = torch.zeros(1001, device=device, dtype=torch.bfloat16)
long[777] = float("nan") if rank else 5
nbddp.all_gather(long, name="long")
nbddp.all_gather({"small": torch.arange(4, device=device).view(2, 2)}, name="nested")
""")
    said = capsys.readouterr().out
    assert "[1001] from 0 to 5" in said and "NaN on rank 1" in said and "{'small': [[0, 1], [2, 3]]}" in said
    assert len(cluster.history["loss"].steps) > len(cluster.metrics["loss"].steps)
