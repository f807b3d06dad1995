//! The model of the file server's load in docs/speed.md, against a run with many hosts and users.
//!
//! host2 stands for all the hosts, and runs each user under a number. Those hosts share one NFS cache, so this run makes
//! fewer calls than as many machines would.

use std::time::Duration;

use crate::calls::{PERIOD, SETTLING, count, rate};
use crate::cluster::Cluster;

const HOSTS: usize = 12;
const USERS: usize = 20;
const HAND_OFFS: usize = 6;
/// As many locks as a thousand hosts have, which each plan among several users lists.
const OTHER_LOCKS: usize = 4000;
/// The model's calls: a second for a job and for a runner, and for a hand-off, alone and for each waiting user.
const JOB: f64 = 0.6;
const RUNNER: f64 = 0.1;
const HAND_OFF: f64 = 120.0;
const FOR_EACH_USER: f64 = 25.0;
const FOR_THE_LOCKS: f64 = 500.0;

pub fn many_hosts_and_users_keep_to_the_model(cluster: &Cluster) -> String {
    cluster.new_pool("transport = 'local'\n");
    let as_user = |user: usize, text: &str| {
        let uid = 60_000 + user;
        cluster
            .sh(
                "root@host2",
                &format!("cd /shared; setpriv --reuid {uid} --regid {uid} --clear-groups {text}"),
            )
            .ok()
    };
    cluster.sh("alice@host1", &format!("echo 'sim[1-{HOSTS}]' >$AT/pool/hosts.txt")).ok();
    as_user(0, "gpudibs gpus");
    let job = "--cmd 'mkfifo -m 666 $GATE$GPUDIBS_HOST-$CUDA_VISIBLE_DEVICES; read -r <$GATE$GPUDIBS_HOST-$CUDA_VISIBLE_DEVICES; rm $GATE$GPUDIBS_HOST-$CUDA_VISIBLE_DEVICES'";
    as_user(0, &format!("gpudibs submit --sweep n=1..{} {job}", 2 * HOSTS));
    for user in 1..=USERS {
        as_user(user, &format!("gpudibs submit --sweep n=1..5 {job}"));
        cluster.until(
            "root@server",
            &format!("[ $(grep -ls GPU- $AT/pool/users/{}/runners/* | wc -l) = {HOSTS} ]", 60_000 + user),
        );
    }
    rate(cluster, SETTLING);
    let at_rest = rate(cluster, PERIOD)[1];
    let expected = (2 * HOSTS) as f64 * JOB + (HOSTS * USERS) as f64 * RUNNER;
    assert!(at_rest <= expected, "{at_rest} calls a second, and the model has {expected}");

    // Each hand-off is given the time for every runner to take note of it.
    let hand_offs = |card: usize| {
        let pause = Duration::from_secs(25);
        let began = std::time::Instant::now();
        let calls = count(cluster, || {
            for host in 1..=HAND_OFFS {
                cluster
                    .sh(
                        "root@host2",
                        &format!("echo | dd of=${{GATE}}sim{host}-{card} conv=nocreat status=none"),
                    )
                    .ok();
                std::thread::sleep(pause);
            }
        });
        (calls[1] - at_rest * began.elapsed().as_secs_f64()) / HAND_OFFS as f64
    };
    let (hand_off, most) = (hand_offs(0), HAND_OFF + USERS as f64 * FOR_EACH_USER);
    cluster
        .sh(
            "root@server",
            &format!("cd $AT/pool/locks; seq -f GPU-other-%g.lock {OTHER_LOCKS} | xargs touch"),
        )
        .ok();
    let among_locks = hand_offs(1);
    cluster.sh("root@host2", &format!("pkill -KILL -u $(seq -s, 60000 {})", 60_000 + USERS)).ok();
    let figures = format!(
        "{HOSTS} hosts and {USERS} users: {at_rest:.1} calls a second, where the model has {expected:.1}; \
         a hand-off {hand_off:.0}, where it has {most}; among {OTHER_LOCKS} more locks {among_locks:.0}"
    );
    assert!(hand_off <= most && among_locks <= most + FOR_THE_LOCKS, "{figures}");
    figures
}
