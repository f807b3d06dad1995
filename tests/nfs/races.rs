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

pub fn bookings_never_overlap_and_sharers_never_get_more_than_fits(cluster: &Cluster) -> String {
    cluster.new_pool("");
    let everyone = ["alice@host1", "bob@host1", "alice@host2", "bob@host3"];
    let race = |text: &str| everyone.map(|who| cluster.spawn(who, text)).map(Run::run);
    let requests = race("gpudibs book --json --host host3 --gpus 2 --at now --for 1h");
    let (won, lost): (Vec<_>, Vec<_>) = requests.into_iter().partition(|ran| ran.code == Some(0));
    lost.into_iter().for_each(|ran| drop(ran.exits(75).says("the next free slot")));
    assert_eq!(won.len(), 1);
    let booking = won[0].json();
    let [booker, other] = if booking["user"] == "alice" { ["alice", "bob"] } else { ["bob", "alice"] };
    cluster
        .sh(&format!("{other}@host1"), "gpudibs submit --now --host host3 -- witness :")
        .exits(75)
        .says("booked by");

    let shares = "for n in 1 2; do gpudibs submit --now --host host2 --share 10 --env SHARE=10 -- \
        witness 'await ${GATE}go' || [ $? = 75 ] || exit; done";
    let started: usize = race(shares).map(|ran| cluster.accept(ran.ok()).len()).iter().sum();
    assert_eq!(started, 4);
    let waits = cluster.submit(&format!("{other}@host1"), "--host host3 --share 10 --env SHARE=10", ":");
    cluster.sh(&format!("{booker}@host2"), &format!("gpudibs unbook {}", booking["booking_id"])).ok();
    cluster.await_status(&[waits], "completed");
    cluster.open_gate("host2", "go");
    assert_eq!(cluster.judge().ends["completed"], 5);
    String::new()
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
