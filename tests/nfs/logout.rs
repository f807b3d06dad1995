//! A host under a real systemd, whose logind kills a session's processes when it ends.

use crate::cluster::Cluster;

const ME: &str = "alice@host1";
const ROOT: &str = "root@host3";

/// It leaves host3 under systemd, so it comes last.
pub fn jobs_and_runners_outlive_a_logout_or_are_refused(cluster: &Cluster) -> String {
    cluster.lab("crash host3");
    cluster.lab("boot host3 --systemd");
    cluster.until(ROOT, "busctl status org.freedesktop.login1 >/dev/null");
    cluster.new_pool("");

    without_linger_a_host_is_refused(cluster);
    cluster.sh(ROOT, "loginctl enable-linger alice").ok();
    log_out(cluster);
    with_linger_a_job_and_a_runner_go_on(cluster);
    a_kill_for_memory_is_oom_and_stops_nothing_else(cluster);
    with_linger_a_cgroup_keeps_a_job_to_its_memory(cluster);
    cluster.judge();
    String::new()
}

fn without_linger_a_host_is_refused(cluster: &Cluster) {
    let fix = "loginctl enable-linger";
    cluster.sh(ME, "gpudibs doctor").exits(1).prints("host3").prints(fix);
    for options in ["", "--at 'in 1h'"] {
        cluster.sh(ME, &format!("gpudibs submit --host host3 {options} -- witness :")).exits(1).says(fix);
    }
    cluster.accept(cluster.sh(ME, "gpudibs submit -- witness :").ok().says("started on host2"));

    // A pool of the machine's own is used from the user's session, which may well last.
    let local = "export GPUDIBS_POOL=~/pool; mkdir -p ~/pool; cp $AT/pool/pool.toml ~/pool; echo localhost >~/pool/hosts.txt";
    cluster
        .sh("alice@host3", &format!("{local}; gpudibs submit -- true"))
        .ok()
        .says("will not outlive your logout");
    // There the job shares the scope of its terminal, which systemd stops after a kill for memory.
    let in_terminal = "systemd-run --user --scope --quiet -p MemoryMax=60M gpudibs submit --cmd 'tail /dev/zero; sleep 1000'";
    let text = format!("{local}; gpudibs --json wait $({in_terminal})");
    assert_eq!(cluster.sh("alice@host3", &text).json()["jobs"][0]["status"], "oom");
}

fn with_linger_a_job_and_a_runner_go_on(cluster: &Cluster) {
    cluster.sh(ME, "gpudibs doctor").ok();
    let running = cluster.hold(ME, "host3", "--gpus 2");
    let waiting = cluster.submit(ME, "--host host3", ":");
    cluster.sh(ME, "ssh host3 'setsid sleep 1001 </dev/null >/dev/null 2>&1 &'").ok();
    log_out(cluster);
    // That one shows that logind does kill.
    cluster.sh(ROOT, "pgrep -fx 'sleep 1001'").exits(1);
    cluster.open_gate("host3", "go");
    cluster.await_status(&[running, waiting], "completed");
}

fn a_kill_for_memory_is_oom_and_stops_nothing_else(cluster: &Cluster) {
    let limit = "systemctl --user set-property --runtime $(basename $(cat /proc/self/cgroup)) MemoryMax=60M";
    for (rest, status) in [("exit", "oom"), ("sleep 3", "completed")] {
        let text = format!("XDG_RUNTIME_DIR=/run/user/$(id -u) {limit} && tail /dev/zero; {rest}");
        let id = cluster.submit(ME, "--host host3", &text);
        assert_eq!(cluster.json(ME, &format!("wait {id}"))["jobs"][0]["status"], status);
    }
}

fn with_linger_a_cgroup_keeps_a_job_to_its_memory(cluster: &Cluster) {
    let text = "cat /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/memory.max; tail /dev/zero; exit 0";
    let id = cluster.submit(ME, "--host host3 --mem 60M", text);
    assert_eq!(
        cluster.json(ME, &format!("wait {id}"))["jobs"][0]["reason"],
        "used more RAM than its --mem of 60 MB"
    );
    cluster.sh(ME, &format!("gpudibs logs {id}")).prints(&(60 << 20).to_string());
}

/// Closes all of alice's connections to host3, and waits until logind has cleared their sessions away.
fn log_out(cluster: &Cluster) {
    cluster.sh(ROOT, "pkill -u alice -x sshd");
    cluster.until(ROOT, "! ls -d /sys/fs/cgroup/user.slice/user-$(id -u alice).slice/session-* &>/dev/null");
}
