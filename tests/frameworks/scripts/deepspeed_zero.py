"""Two spawned ranks train under ZeRO-Offload. They meet through a file, and talk on loopback."""

import multiprocessing
import os


def work(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_SIZE="2")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    import deepspeed
    import torch
    from training import OPTIONS, STEPS, assert_trained_as, loss_of, make_model

    # It would compile for a minute to reduce through shared memory.
    deepspeed.ops.__compatible_ops__ = {}
    meeting = f"file://{os.path.abspath('meeting')}"
    torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=2)
    config = {
        "train_micro_batch_size_per_gpu": 16,
        "optimizer": {"type": "AdamW", "params": OPTIONS},
        "zero_optimization": {
            "stage": 2,
            "offload_optimizer": {"device": "cpu", "pin_memory": False},
            "reduce_bucket_size": 1000,
        },
        "gradient_clipping": 0,
    }
    model = make_model()
    engine, *_ = deepspeed.initialize(model=model, config=config)
    assert engine.basic_optimizer.ds_opt_adam.__name__.startswith("opkiln.")
    for step in range(STEPS):
        engine.backward(loss_of(engine, step * 2 + rank))
        engine.step()
    assert_trained_as(model, torch.optim.AdamW, ranks=2)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    ranks = [multiprocessing.get_context("spawn").Process(target=work, args=[n]) for n in (0, 1)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0, 0]
