//! A real PyTorch training that is stopped in every way, on the processor. It needs root, for a second account.

use gpudibs_pool::Timestamp;
use serde_json::json;

use super::*;

/// Trains with loader workers, and saves on USR1. In attempt 3 it takes no notice of that, and saves on TERM. Each of
/// the first three attempts slows down after some steps, to wait for its stop.
const TRAINER: &str = r#"import hashlib, os, pathlib, signal, sys, time, torch

class Data(torch.utils.data.Dataset):
    def __getitem__(self, index):
        x = torch.randn(8, generator=torch.Generator().manual_seed(index))
        return x, x.sum(0, keepdim=True).sin()

attempt, is_broken = int(os.environ["GPUDIBS_ATTEMPT"]), sys.argv[1] == "broken"
checkpoint, stopping = pathlib.Path(os.environ["GPUDIBS_OUTPUT"]) / "checkpoint.pt", []
signal.signal(signal.SIGUSR1, lambda *_: attempt == 3 or stopping.append(1))
signal.signal(signal.SIGTERM, lambda *_: stopping.append(1))
torch.manual_seed(0)
torch.set_num_threads(1)
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
optimizer, first = torch.optim.Adam(model.parameters()), 0
if checkpoint.exists():
    weights, moments, first = torch.load(checkpoint)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)

batches = [range(step * 4, step * 4 + 4) for step in range(first, 2000)]
for step, (x, y) in enumerate(torch.utils.data.DataLoader(Data(), batch_sampler=batches, num_workers=2), first):
    if stopping:
        torch.save((model.state_dict(), optimizer.state_dict(), step), checkpoint)
        print("saved at", step, flush=True)
        sys.exit(0)
    optimizer.zero_grad()
    (model(x) - y).square().mean().backward()
    optimizer.step()
    if is_broken and attempt < 4 and step >= first + 50:
        print("training", attempt, flush=True)
        time.sleep(0.2)
print("weights", hashlib.sha256(str([it.tolist() for it in model.parameters()]).encode()).hexdigest())
"#;

#[test]
fn a_training_is_warned_preempted_and_timed_out_and_ends_with_the_same_weights() {
    let mut lab = Lab::with_one_gpu().with_accounts();
    lab.set("jobs.kill_grace = '60s'");
    lab.write("work/train.py", TRAINER);
    // torchrun passes TERM on to its workers' loaders too, so the attempt that saves on TERM does without it.
    let command = |kind: &str| {
        format!(
            "cmd=torchrun; [ $GPUDIBS_ATTEMPT != 3 ] || cmd=python; {PYTHON_BIN}/$cmd train.py {kind} | tee log"
        )
    };
    let id = lab.submit("--time 1h --signal USR1@5s --resumes 2 --preemptible", &command("broken"));
    // An attempt's limit is cut to moments once it trains. The next attempt would have that limit too, so an
    // outsider keeps it waiting until the limit is long again. The driver shows that one only by its memory.
    let run_out_of_time = |attempt: u32| {
        await_output(&lab, &id, &format!("training {attempt}"));
        lab.change_gpu("a", 0, json!({"memory_used_mb": 9000}));
        let started_at: Timestamp = serde_json::from_value(lab.show(&id)["started_at"].take()).unwrap();
        lab.run(&format!("update {id} --time {}s", started_at.age().as_secs() + 10)).ok();
        eventually("the next attempt waits", || lab.show(&id)["attempt"] == attempt + 1);
        lab.run(&format!("update {id} --time 1h")).ok();
        lab.change_gpu("a", 0, json!({"memory_used_mb": 0}));
    };

    run_out_of_time(1);
    await_output(&lab, &id, "training 2");
    lab.command_as(USERS[0], "run --now -- true").run().ok();
    run_out_of_time(3);
    assert_eq!(standing(&lab.wait(&id)), "completed 4");

    let stops = [
        (id.clone(), "time limit"),
        (format!("{id}.2"), "gave way to user1"),
        (format!("{id}.3"), "reached its"),
    ];
    for (attempt, why) in stops {
        assert_has(&end_of(&lab, &attempt)["reason"], why);
        assert_has(lab.file(&attempt, "stdout.log"), "saved at");
    }
    let unbroken = lab.submit("", &command("unbroken"));
    lab.wait(&unbroken);
    assert_has(lab.file(&unbroken, "stdout.log"), "weights");
    assert_eq!(lab.file(&format!("{id}.4"), "stdout.log"), lab.file(&unbroken, "stdout.log"));
}

/// Says in each rank and each of its loader's workers when it is warned. The ranks then agree to save together.
const LIGHTNING: &str = r#"import lightning, os, signal, sys, time, torch

warned = []
def note(*_):
    warned.append(1)
    who = "worker" if torch.utils.data.get_worker_info() else "rank"
    os.write(1, f"warned {who} {os.environ.get('LOCAL_RANK', 0)}\n".encode())
signal.signal(signal.SIGUSR1, note)

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)
    def training_step(self, batch, step):
        print("training", flush=True)
        time.sleep(0.2)
        return self.layer(batch).sum()
    def on_train_batch_end(self, *_):
        if self.trainer.strategy.reduce_boolean_decision(bool(warned), all=True):
            self.trainer.save_checkpoint(os.environ["GPUDIBS_OUTPUT"] + "/last.ckpt")
            sys.exit()

trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", barebones=True, max_epochs=1)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(9999, 1), num_workers=1))
"#;

#[test]
fn under_lightning_every_rank_is_warned_and_no_loaders_worker() {
    let lab = Lab::with_one_gpu();
    lab.write("work/train.py", LIGHTNING);
    let id = lab.submit(WARNABLE, &format!("{PYTHON_BIN}/python train.py"));
    await_output(&lab, &id, "training");
    warn(&lab, &id);
    assert_eq!(standing(&lab.wait(&id)), "timeout 1");
    let log = lab.file(&id, "stdout.log");
    let mut warned = Vec::from_iter(log.lines().filter_map(|line| Some(line.split_once("warned ")?.1)));
    warned.sort();
    assert_eq!(warned, ["rank 0", "rank 1"]);
    assert_eq!(lab.names_in(&format!("pool/jobs/{id}/output")), ["last.ckpt"]);
}
