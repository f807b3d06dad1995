//! The processes that a runner keeps ready for its next job.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::harness::*;

/// The supervisor and the leader of a job that has been claimed.
fn holder_of(lab: &Lab, id: &str) -> [i32; 2] {
    let claim: Value = serde_json::from_str(&lab.await_file(&format!("pool/jobs/{id}/claim.json"))).unwrap();
    ["supervisor", "group"].map(|who| claim["holder"][who]["pid"].as_i64().unwrap() as i32)
}

/// Jobs that have waited on one card. Each runs until there is a file with its id as its name.
fn queued_jobs(lab: &Lab, count: usize) -> Vec<String> {
    lab.hold("");
    let text = "until [ -e $LAB/$GPUDIBS_JOB_ID ]; do sleep 0.02; done";
    let ids = (0..count).map(|_| lab.submit("", text)).collect();
    lab.open_gate();
    ids
}

#[test]
fn each_job_of_a_burst_has_its_own_supervisor_in_its_own_session() {
    let lab = Lab::with_one_gpu();
    let mut supervisors = BTreeSet::new();
    for id in queued_jobs(&lab, 5) {
        let [supervisor, leader] = holder_of(&lab, &id);
        assert_eq!(gpudibs_locks::processes::stat(leader).unwrap().session, supervisor);
        assert!(supervisors.insert(supervisor));
        lab.write(&id, "");
    }
}

#[test]
fn no_job_fails_because_a_process_that_was_ready_for_it_has_been_killed() {
    for victim in ["job-leader", " supervise "] {
        let lab = Lab::with_one_gpu();
        let (ids, mut kills) = (queued_jobs(&lab, 8), 0);
        for id in &ids {
            lab.await_status(id, "running");
            // A job's command has its leader's name until it has been executed.
            let [supervisor, _] = holder_of(&lab, id);
            let is_spare =
                |pid| gpudibs_locks::processes::stat(pid).is_some_and(|it| it.session != supervisor);
            // This command takes longer than the runner needs to get a standby.
            lab.run("locks").ok();
            for (pid, _) in
                lab.processes().iter().filter(|(pid, line)| line.contains(victim) && is_spare(*pid))
            {
                end_process(*pid);
                kills += 1;
            }
            lab.write(id, "");
        }
        assert!(kills > 0);
        assert!(ids.iter().all(|id| lab.wait(id)["status"] == "completed"), "{victim}");
    }
}
