//! How many calls the file server gets, as each client's kernel counts them.

use std::time::{Duration, Instant};

use crate::cluster::Cluster;

const ME: &str = "alice@host1";
const JOBS: usize = 6;

pub fn each_thing_takes_few_calls(cluster: &Cluster) -> String {
    cluster.new_pool("");
    let mut figures = Vec::new();
    // The limits leave room for what slow machines add: signs of life, and caches that run out.
    let mut note = |what: &str, calls: f64, most: f64| {
        figures.push(format!("{what}: {calls:.1}"));
        (calls <= most).then_some(()).ok_or(format!("{what} took {calls:.1} calls"))
    };
    let mut outcomes = Vec::new();
    let submit = |options: &str| cluster.sh(ME, &format!("gpudibs submit {options}")).ok().stdout;
    let launch = || {
        submit("--host host2 -- true");
        cluster.await_quiet("host2");
    };
    launch();
    let [login, host, _] = count(cluster, launch);
    outcomes.push(note("a launch, on the login node", login, 130.0));
    outcomes.push(note("on the host, with the job's end", host, 230.0));

    // On host1 a job runs with no runner. One runner's cards are all locked, and the other's are free.
    cluster.sh(ME, "echo host1 >>$AT/pool/hosts.txt").ok();
    let alone = cluster.hold("bob@host1", "host1", "");
    let holder = cluster.hold(ME, "host2", "--gpus 2");
    let waiting = submit(&format!("--host host2 --gpus 2 --sweep n=1..{JOBS} -- true {{n}}"));
    let dependant = submit(&format!("--host host3 --after-any {} -- true", waiting.lines().last().unwrap()));
    cluster.until("root@server", "[ $(grep -l GPU- $AT/pool/users/alice/runners/* | wc -l) = 2 ]");
    rate(cluster, Duration::from_secs(10));
    // Whole periods: the load is recorded about every minute, and a runner reviews its memory every five.
    // A single minute may hold one record more.
    let (seconds, slack) = if cluster.is_short { (60, 0.6) } else { (300, 0.0) };
    let [job, full, free] = rate(cluster, Duration::from_secs(seconds));
    outcomes.push(note("a running job, a second", job, 2.0 + slack));
    outcomes.push(note("an idle runner beside one", full, 3.6 + slack));
    outcomes.push(note("alone, with free cards", free, 2.0 + slack));
    cluster.open_gate("host1", "go");
    cluster.await_status(&[alone], "completed");
    cluster.await_quiet("host1");

    let ls = || {
        cluster.sh(ME, "gpudibs ls").ok();
        count(cluster, || drop(cluster.sh(ME, "gpudibs ls").ok()))[0]
    };
    let few = ls();
    submit("--name more --hold --sweep n=1..10 -- true {n}");
    outcomes.push(note("`ls` of 8 jobs", few, 150.0));
    outcomes.push(note("for each further one", (ls() - few) / 10.0, 10.0));
    cluster.sh(ME, "gpudibs cancel --batch more").ok();

    let [_, host, onlooker] = count(cluster, || {
        cluster.open_gate("host2", "go");
        cluster.await_status(&[holder.as_str(), waiting.lines().last().unwrap()], "completed");
    });
    outcomes.push(note("a hand-off", host / JOBS as f64, 330.0));
    outcomes.push(note("for a runner that only looks on", onlooker / JOBS as f64, 60.0));
    cluster.await_status(&[dependant.trim()], "completed");
    ["host1", "host2", "host3"].into_iter().for_each(|host| cluster.await_quiet(host));
    let figures = figures.join("; ");
    assert!(outcomes.iter().all(Result::is_ok), "{outcomes:?}\n{figures}");
    figures
}

/// By host1, host2 and host3.
fn count(cluster: &Cluster, work: impl FnOnce()) -> [f64; 3] {
    let before = totals(cluster);
    work();
    let after = totals(cluster);
    [0, 1, 2].map(|at| after[at].0 - before[at].0)
}

fn rate(cluster: &Cluster, length: Duration) -> [f64; 3] {
    let before = totals(cluster);
    std::thread::sleep(length);
    let after = totals(cluster);
    [0, 1, 2].map(|at| (after[at].0 - before[at].0) / (after[at].1 - before[at].1).as_secs_f64())
}

fn totals(cluster: &Cluster) -> [(f64, Instant); 3] {
    let text = "while read -r kind calls _; do [ $kind != rpc ] || echo $calls; done </proc/net/rpc/nfs";
    [1, 2, 3].map(|host| {
        (cluster.sh(&format!("root@host{host}"), text).stdout.trim().parse().unwrap(), Instant::now())
    })
}
