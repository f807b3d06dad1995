//! How soon one machine learns what another has done. Left to itself, NFS hides it for 30 to 60 s.

use std::collections::HashMap;
use std::io::{BufRead, BufReader};
use std::process::Child;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use crate::cluster::Cluster;

/// Emulated processors are slow and uneven, so this only tells a fresh look from a cached one. The
/// figures tell the rest.
const CACHED: Duration = Duration::from_secs(15);
const ME: &str = "alice@host1";

pub fn starts_output_and_ends_show_on_other_machines_at_once(cluster: &Cluster) -> String {
    cluster.new_pool("");
    // Jobs say what they do on a FIFO of their own host, which reaches the test without NFS.
    let mut lines = Lines::new();
    for host in ["host2", "host3"] {
        cluster.sh(&format!("root@{host}"), "mkfifo -m 666 ${GATE}says").ok();
        let relay = "while read -r line && [ $line != bye ]; do echo $line; done <>${GATE}says";
        lines.watch(cluster.spawn(&format!("root@{host}"), relay));
    }
    let say = |word: &str| format!("echo {word} >${{GATE}}says");
    cluster.hold(ME, "host2", "--gpus 2");
    let steps = [
        &say("starts"),
        "await ${GATE}print",
        "echo printed",
        &say("prints"),
        "await ${GATE}end",
        &say("ends"),
    ];
    let id = cluster.submit(ME, "--host host2", &steps.join("; "));
    cluster.submit(ME, &format!("--host host3 --after-ok {id}"), &say("depends"));
    let held = cluster.submit(ME, "--host host3 --hold", &say("found"));
    lines.watch(cluster.spawn(ME, &format!("gpudibs logs -f {id} 2>&1")));
    lines.watch(cluster.spawn(ME, &format!("gpudibs wait {id} && echo waited")));
    // One look must do, on a machine whose caches the look before has filled.
    let is_listed_as = |status: &str| {
        cluster.await_status(&[&id], status);
        let listing = cluster.json("bob@host3", "ls --user alice");
        let job = listing["jobs"].as_array().unwrap().iter().find(|job| job["job_id"] == *id).unwrap();
        assert_eq!(job["status"], status);
    };
    is_listed_as("queued");
    lines.time_of("no output yet");

    cluster.open_gate("host2", "go");
    let start = lines.delay("starts", "started on host2");
    is_listed_as("running");
    cluster.open_gate("host2", "print");
    let output = lines.delay("prints", "printed");
    // A release by hand, of which no runner is told.
    let release = format!(
        "cd $AT/pool/users/alice/tickets; sed -i 's/\"held\": true/\"held\": false/' {held}; echo released"
    );
    lines.watch(cluster.spawn(ME, &release));
    let ticket = lines.delay("released", "found");
    cluster.open_gate("host2", "end");
    let (end, dependant) = (lines.delay("ends", "waited"), lines.delay("ends", "depends"));
    is_listed_as("completed");

    for host in ["host2", "host3"] {
        cluster.sh(&format!("root@{host}"), &say("bye")).ok();
    }
    assert_eq!(cluster.judge().ends["completed"], 4);
    format!(
        "`logs -f` told of the start after {start:.1} s and of output after {output:.1} s, `wait` of the end after \
         {end:.1} s. A dependant ran after {dependant:.1} s, and a changed ticket's job after {ticket:.1} s"
    )
}

/// What several commands print, with when each line came.
struct Lines {
    channel: (Sender<(String, Instant)>, Receiver<(String, Instant)>),
    seen: HashMap<String, Instant>,
}

impl Lines {
    fn new() -> Lines {
        Lines { channel: mpsc::channel(), seen: HashMap::new() }
    }

    fn watch(&self, mut command: Child) {
        let sender = self.channel.0.clone();
        std::thread::spawn(move || {
            for line in BufReader::new(command.stdout.take().unwrap()).lines() {
                let _ = sender.send((line.unwrap(), Instant::now()));
            }
            command.wait()
        });
    }

    fn time_of(&mut self, start: &str) -> Instant {
        loop {
            if let Some((_, time)) = self.seen.iter().find(|(line, _)| line.starts_with(start)) {
                return *time;
            }
            let next = self.channel.1.recv_timeout(Duration::from_secs(120));
            self.seen.extend([next.unwrap_or_else(|_| panic!("never printed: {start}"))]);
        }
    }

    /// In seconds.
    fn delay(&mut self, cause: &str, effect: &str) -> f64 {
        let delay = self.time_of(effect).saturating_duration_since(self.time_of(cause));
        assert!(delay < CACHED, "`{effect}` came {delay:?} after `{cause}`");
        delay.as_secs_f64()
    }
}
