//! Several machines and users at once.

use crate::cluster::Cluster;
use crate::harness::Run;

pub fn submits_from_three_machines_and_two_users_never_collide(cluster: &Cluster) -> String {
    cluster.new_pool("");
    // Jobs that queue are raced for by both hosts' runners. `--now` races for the same cards from outside.
    let submits = r#"
        for options in --now '' '--gpus 2'; do
            gpudibs submit $options -- witness 'sleep 1' || [ $? = 75 ] || exit
        done
        gpudibs submit --sweep n=1..3 -- witness 'sleep 0.{n}'"#;
    let racers =
        ["alice@host1", "bob@host1", "alice@host2", "bob@host3"].map(|who| cluster.spawn(who, submits));
    let accepted: usize = racers.map(|racer| cluster.accept(racer.run().ok()).len()).iter().sum();
    let verdict = cluster.judge();
    assert_eq!((verdict.runs, verdict.ends["completed"]), (accepted, accepted));
    format!("{accepted} jobs")
}

pub fn one_user_clears_anothers_dead_lock_and_never_a_live_one(cluster: &Cluster) -> String {
    cluster.new_pool("");
    cluster.sh("root@host2", "mount -o remount,hidepid=2 /proc").ok();
    let id = cluster.hold("alice@host1", "host2", "--gpus 2");
    let kill = |field: &str| {
        let holder =
            cluster.sh("alice@host2", &format!("cat $AT/pool/jobs/{id}/claim.json")).json()["holder"].take();
        let target = if field == "group" { "-" } else { "" }.to_owned() + &holder[field]["pid"].to_string();
        cluster.sh("alice@host2", &format!("kill -KILL -- {target}")).ok();
        cluster.until("alice@host2", &format!("! kill -0 -- {target}"));
    };
    let intrude = || {
        cluster.sh("bob@host1", "umask 077; gpudibs clean-locks --force host2 >&2; gpudibs submit --now --host host2 -- witness :")
    };
    intrude().exits(75);
    kill("supervisor");
    intrude().exits(75);
    kill("group");
    cluster.accept(intrude().ok().says("removed the lock of alice's job"));
    assert_eq!(cluster.judge().ends["lost"], 1);
    cluster.sh("root@host2", "mount -o remount,hidepid=0 /proc").ok();
    String::new()
}
