//! Real training between hosts that have networks of their own. Needs root.

use serde_json::json;

use super::*;

const ALL_REDUCE: &str = "import os, torch, torch.distributed as dist
dist.init_process_group('gloo')
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
if os.environ.get('FAILS') == str(dist.get_rank()):
    raise ValueError('the loss is nan')
dist.barrier()
os.write(1, f'sum {total.item()} at {os.environ[\"MASTER_ADDR\"]}\\n'.encode())
dist.destroy_process_group()";

const LIGHTNING: &str = "import os, lightning, torch
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
    def training_step(self, batch):
        total = self.all_gather(torch.tensor(self.global_rank + 1)).sum()
        os.write(1, f'sum {total}\\n'.encode())
        return self.layer(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())
lightning.Trainer(accelerator='cpu', devices=1, strategy='ddp', max_steps=1, barebones=True).fit(Model(), torch.utils.data.DataLoader(torch.ones(4, 1)))";

fn two_networks() -> Lab {
    Lab::new(&[("a", &[24, 24]), ("b", &[24, 24])]).in_own_networks()
}

#[test]
fn a_bare_torchrun_sums_over_both_hosts_and_a_failure_names_its_node() {
    let lab = two_networks();
    lab.write("work/sum.py", ALL_REDUCE);
    let torchrun = format!("-- {PYTHON_BIN}/torchrun sum.py");
    lab.run(&format!("run --total-gpus 4 {torchrun}")).ok();
    let line = "sum 10 at 10.9.0.1\n";
    assert_eq!(lab.run("logs last --node all").stdout, format!("[0] {line}[0] {line}[1] {line}[1] {line}"));
    lab.run(&format!("run --nodes 2 --env FAILS=1 {torchrun}")).exits(1);
    let reason = lab.show("last")["reason"].take();
    ["node 1 (b)", "ValueError: the loss is nan"].into_iter().for_each(|part| assert_has(&reason, part));
}

#[test]
fn a_bare_lightning_script_trains_on_both_hosts() {
    let lab = two_networks();
    lab.write("work/train.py", LIGHTNING);
    lab.run(&format!("run --nodes 2 -- {PYTHON_BIN}/python train.py")).ok();
    assert_eq!(lab.run("logs last --node all").stdout, "[0] sum 3\n[1] sum 3\n");
}

#[test]
fn doctor_checks_that_hosts_reach_each_other_at_their_addresses() {
    let mut lab = two_networks();
    let findings = |lab: &Lab| {
        let checks = lab.run("--json doctor").json()["checks"].take();
        json!(Vec::from_iter(
            checks.as_array().unwrap().iter().filter(|it| it["check"] == "network").map(|it| &it["detail"])
        ))
    };
    assert_eq!(
        findings(&lab),
        json!(["at 10.9.0.1, and reaches 1 other host", "at 10.9.0.2, and reaches 1 other host"])
    );
    lab.set("hosts = [{name = 'a', address = 'docker0'}]");
    assert_has(findings(&lab), "it does not reach a at 172.17.0.1");
    lab.run("run --nodes 2 --cmd 'echo $MASTER_ADDR $GLOO_SOCKET_IFNAME'").ok().prints("172.17.0.1 docker0");
    let inner =
        format!("{GPUDIBS} run --gpus 0 -- printenv GLOO_SOCKET_IFNAME NCCL_SOCKET_IFNAME GPUDIBS_HOSTFILE");
    assert_eq!(lab.run(&format!("run --nodes 2 --cmd '[ $NODE_RANK = 1 ] || {inner}'")).exits(1).stdout, "");
    lab.set("hosts = [{name = 'a', address = 'a'}]");
    assert_has(findings(&lab), "leads to none but the loopback");
    lab.run("run --now --nodes 2 -- true").exits(125).says("leads to none but the loopback");
}
