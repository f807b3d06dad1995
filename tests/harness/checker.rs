//! Judges a pool at rest by what its jobs recorded as `fixtures/witness`. It shares no code with gpudibs.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use serde_json::Value;

#[derive(Debug, Default)]
pub struct Verdict {
    /// Each starts with the promise that it breaks.
    pub breaches: Vec<String>,
    pub runs: usize,
    /// How many runs exited with 0, those of pruned jobs included.
    pub successes: usize,
    /// How many of the attempts that are not pruned ended in each state.
    pub ends: BTreeMap<String, usize>,
}

pub const DOUBLE_BOOKED: &str = "one GPU, one job";
pub const RAN_TWICE: &str = "one attempt, one run";
pub const RAN_UNCLAIMED: &str = "only what the claim names runs";
pub const CALLED_DEAD: &str = "an attempt ends after all its nodes";
const LOST: &str = "no job is lost";
const RESULT_LOST: &str = "no result is lost";
const UNTRUE: &str = "the files are the truth";

/// `accepted` are the ids that a command has printed.
pub fn judge(pool: &Path, records: &Path, accepted: &[String]) -> Verdict {
    let mut verdict = Verdict::default();
    let mut runs: BTreeMap<String, Vec<(String, String)>> = BTreeMap::new();
    for name in names(records) {
        let [attempt, host, _] = name.split('+').collect::<Vec<_>>()[..] else { panic!("{name}") };
        runs.entry(attempt.into()).or_default().push((host.into(), text(&records.join(&name))));
        verdict.runs += 1;
    }
    runs.iter().for_each(|(attempt, runs)| verdict.judge_runs(attempt, runs));
    // A prune that died may leave later attempts without their first.
    for attempt in names(&pool.join("jobs"))
        .into_iter()
        .filter(|name| pool.join("jobs").join(name.split('.').next().unwrap()).exists())
    {
        let runs = runs.remove(&attempt).unwrap_or_default();
        let job = attempt.split('.').next().unwrap();
        verdict.judge_attempt(&pool.join("jobs").join(&attempt), &runs, accepted.iter().any(|id| id == job));
    }
    for id in accepted.iter().chain(runs.keys()) {
        let job = id.split('.').next().unwrap();
        let has_outcome = |user: &String| {
            pool.join(format!("users/{user}/outcomes/{}/{job}", &job[job.len() - 8..][..2])).exists()
        };
        if !pool.join("jobs").join(id).exists() && !names(&pool.join("users")).iter().any(has_outcome) {
            verdict.breaches.push(format!("{LOST}: {id} has no folder"));
        }
    }
    let had_results =
        runs.iter().filter(|(_, runs)| runs.iter().any(|(_, record)| record.contains("/output/")));
    verdict.breaches.extend(had_results.map(|(id, _)| format!("{RESULT_LOST}: {id} was pruned")));
    verdict.breaches.extend(leftovers(pool).iter().map(|path| format!("{UNTRUE}: {path} is left")));
    verdict
}

/// `bookings` are what `book --json` has printed for cards of 24 GB, each with the time by which it had.
pub fn judge_bookings(pool: &Path, bookings: &[(Value, String)]) -> Vec<String> {
    let covers = |booking: &Value, card: &Value, time: &Value| {
        booking["gpu_uuids"].as_array().unwrap().contains(card)
            && (booking["starts_at"].as_str()..booking["ends_at"].as_str()).contains(&time.as_str())
    };
    let mut breaches = Vec::new();
    for (booking, _) in bookings {
        for card in booking["gpu_uuids"].as_array().unwrap() {
            let at_once = bookings.iter().filter(|(other, _)| covers(other, card, &booking["starts_at"]));
            let mb: u64 = at_once.map(|(other, _)| other["share_mb"].as_u64().unwrap_or(23 << 10)).sum();
            breaches.extend((mb > 23 << 10).then(|| format!("{DOUBLE_BOOKED}: {booking} overlaps others")));
        }
    }
    for attempt in names(&pool.join("jobs")) {
        let json = |file| {
            serde_json::from_str(&text(&pool.join("jobs").join(&attempt).join(file))).unwrap_or(Value::Null)
        };
        let (spec, claim) = (json("job.json"), json("claim.json"));
        let nodes = claim["nodes"].as_array().cloned().unwrap_or_else(|| vec![claim.clone()]);
        for card in nodes.iter().flat_map(|node| node["gpus"].as_array().into_iter().flatten()) {
            // Its lock lies between these two times.
            let intrudes = |(booking, known_at): &&(Value, String)| {
                [&spec["created_at"], &claim["started_at"]]
                    .iter()
                    .all(|time| covers(booking, &card["uuid"], time))
                    && spec["created_at"].as_str() > Some(known_at)
                    && spec["user"] != booking["user"]
                    && claim["terms"]["preemptible"] != true
                    && (booking["share_mb"].is_null() || spec["needs"]["share_mb"].is_null())
            };
            breaches.extend(
                bookings
                    .iter()
                    .filter(intrudes)
                    .map(|(it, _)| format!("{DOUBLE_BOOKED}: {attempt} began in {it}")),
            );
        }
    }
    breaches
}

/// `updates` are the jobs for which `update` has returned 0, each with its options and the time by which it had.
pub fn judge_updates(pool: &Path, records: &Path, updates: &[(String, &str, String)]) -> Vec<String> {
    let (mut breaches, runs) = (Vec::new(), names(records));
    for (id, options, returned_at) in updates {
        for attempt in (1..).map(|n| if n == 1 { id.clone() } else { format!("{id}.{n}") }) {
            let folder = pool.join("jobs").join(&attempt);
            let json = |file| serde_json::from_str(&text(&folder.join(file))).unwrap_or(Value::Null);
            let (claim, end) = (json("claim.json"), json("end.json"));
            let is_later = |time: &Value| time.as_str() > Some(returned_at);
            // A claim is no proof of a run: a supervisor that finds the update after its claim runs nothing.
            let has_run = runs.iter().any(|run| run.split('+').next() == Some(&attempt));
            let is_broken = match *options {
                "--time 1h" => {
                    is_later(&end["finished_at"]) && end["reason"].to_string().contains("reached its time")
                }
                "--gpus 3" => {
                    has_run && is_later(&claim["started_at"]) && claim["gpus"].as_array().unwrap().len() != 3
                }
                other => panic!("{other}"),
            };
            breaches.extend(
                is_broken.then(|| format!("{UNTRUE}: {attempt} ran without {options}: {claim}, {end}")),
            );
            if !folder.exists() {
                break;
            }
        }
    }
    breaches
}

/// The locks, tickets and signs of life, of which a pool at rest has none.
pub fn leftovers(pool: &Path) -> Vec<String> {
    let of_users = names(&pool.join("users"))
        .into_iter()
        .flat_map(|user| ["tickets", "active"].map(|folder| format!("users/{user}/{folder}")));
    let folders = of_users.chain(["locks".into()]);
    folders
        .flat_map(|folder| names(&pool.join(&folder)).into_iter().map(move |name| format!("{folder}/{name}")))
        .collect()
}

impl Verdict {
    /// What can be told without the attempt's folder, which may have been pruned.
    fn judge_runs(&mut self, attempt: &str, runs: &[(String, String)]) {
        let saw = |words: &str| runs.iter().any(|(_, record)| record.contains(words));
        self.successes += usize::from(saw("exited with 0\n"));
        let mut require = |holds: bool, promise: &str, what: &str| {
            self.breaches.extend((!holds).then(|| format!("{promise}: {attempt} {what}: {runs:?}")));
        };
        require(!saw("in use"), DOUBLE_BOOKED, "shared a card");
        require(!saw("overbooked"), DOUBLE_BOOKED, "met more promises than fit");
        let nodes = BTreeSet::from_iter(
            runs.iter().map(|(_, record)| record.lines().find(|line| line.starts_with("node "))),
        );
        require(
            runs.len() <= nodes.len() && (runs.len() <= 1 || !nodes.contains(&None)),
            RAN_TWICE,
            "ran again",
        );
        require(!saw("was called dead"), CALLED_DEAD, "was called dead while it ran");
    }

    fn judge_attempt(&mut self, folder: &Path, runs: &[(String, String)], is_accepted: bool) {
        let name = folder.file_name().unwrap().to_str().unwrap();
        let json = |file| serde_json::from_str(&text(&folder.join(file))).unwrap_or(Value::Null);
        let word = |file| text(&folder.join(file)).trim().to_owned();
        let (claim, end) = (json("claim.json"), json("end.json"));
        let status = end["status"].as_str().unwrap_or("unfinished");
        *self.ends.entry(status.into()).or_default() += 1;
        let mut require = |holds: bool, promise: &str, what: &str| {
            self.breaches.extend((!holds).then(|| format!("{promise}: {name} {what}: {end}, {runs:?}")));
        };
        let saw = |words: &str| runs.iter().any(|(_, record)| record.contains(words));
        let (job, number) = name.split_once('.').map_or((name, 1), |(job, n)| (job, n.parse().unwrap()));
        let attempt = |number: u32| match number {
            1 => folder.with_file_name(job),
            _ => folder.with_file_name(format!("{job}.{number}")),
        };

        require(!end.is_null(), LOST, "has no end");
        require(status == "completed" || end["reason"].is_string(), LOST, "does not say why it ended");
        require(end["retry"] != true || attempt(number + 1).exists(), LOST, "was not retried");
        let is_unasked = status == "cancelled" && !folder.join("cancel").exists() && end["retry"] != true;
        require(!(is_accepted && number == 1 && is_unasked), LOST, "was cancelled unasked");

        require(word("status") == status, UNTRUE, &format!("has the status `{}`", word("status")));
        require(status != "completed" || saw("exited with 0"), UNTRUE, "did not complete");
        require(status != "completed" || !saw("was cut short"), UNTRUE, "quit after its warning");
        let has_given_way = end["reason"].as_str().is_some_and(|reason| reason.starts_with("gave way"));
        require(
            !has_given_way || claim["terms"]["preemptible"] == true,
            LOST,
            "was pre-empted, and is not pre-emptible",
        );
        let nodes = claim["nodes"].as_array().cloned().unwrap_or_else(|| vec![claim.clone()]);
        require(
            runs.iter().all(|(host, _)| nodes.iter().any(|node| node["host"] == **host)),
            RAN_UNCLAIMED,
            "ran elsewhere",
        );
        let successes = runs.iter().filter(|(_, record)| record.contains("exited with 0\n")).count();
        require(
            status != "completed"
                || json("job.json")["needs"]["nodes"].as_u64().unwrap_or(1) == successes as u64,
            UNTRUE,
            "did not complete on every node",
        );
        for left in
            runs.iter().flat_map(|(_, record)| record.lines()).filter_map(|line| line.strip_prefix("left "))
        {
            let is_there = |path: &Path| text(path) == format!("{job}\n");
            // An artifact that could not be copied stays where it was written.
            let spec = json("job.json");
            let workdir =
                spec["snapshot"]["workdir"].as_str().or(spec["workdir"]["path"].as_str()).unwrap_or_default();
            let is_copied = is_there(&folder.join("artifacts").join(left));
            require(
                is_copied || is_there(&Path::new(workdir).join(left)),
                RESULT_LOST,
                &format!("has lost {left}"),
            );
        }
        // The end of a job across hosts may be that of a node which never ran.
        if !runs.is_empty() && status != "lost" && (runs.len() == nodes.len() || end["exit_code"].is_number())
        {
            let code = word("exit_code");
            require(
                code.parse().ok() == end["exit_code"].as_i64() && !code.is_empty(),
                UNTRUE,
                "has no such exit_code",
            );
            let was_signalled = end["exit_code"].as_i64() > Some(128);
            let node_did_not_start = runs.len() < nodes.len() && end["exit_code"] == 125;
            let is_true = was_signalled || node_did_not_start || saw(&format!("exited with {code}\n"));
            require(is_true, UNTRUE, "exited otherwise");
        }
    }

    #[track_caller]
    pub fn assert_clean(self) -> Verdict {
        assert!(self.breaches.is_empty(), "{:#?}", self.breaches);
        self
    }
}

fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries
        .map(|entry| entry.file_name().into_string().unwrap())
        .filter(|name| !name.starts_with('.'))
        .collect()
}

fn text(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_default()
}
