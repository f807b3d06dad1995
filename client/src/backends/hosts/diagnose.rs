//! What `doctor` makes of each host's diagnosis.

use std::collections::HashMap;

use gpudibs_jobs::rests::CardRecords;
use gpudibs_policy::{HostView, count};
use gpudibs_pool::{Hints, Host, LastFailure, Pool, Timestamp, Transport};
use gpudibs_process::logind::LogoutRisk;
use gpudibs_protocol::Diagnosis;
use gpudibs_protocol::synced::Site;

use super::drivers::{Answer, ask_all_timed};
use super::ssh::HostError;
use super::{network, synced};
use crate::backend::{Findings, Level};
use crate::context::Context;
use crate::failure::Result;
use crate::rests::RestReport;

/// For each card's UUID, the host that showed it first.
type SeenCards = HashMap<String, String>;

pub fn diagnose(context: &Context, findings: &mut Findings) -> Result<()> {
    let pool = &context.pool;
    if pool.settings.unshared_hosts().next().is_some() && which::which("rsync").is_err() {
        findings.problem(
            Level::Fault,
            "rsync",
            "rsync is not installed on this machine",
            "install rsync here",
        );
    }
    let (enabled, disabled): (Vec<Host>, Vec<Host>) =
        context.hosts()?.iter().cloned().partition(|host| host.enabled);
    let answers = ask_all_timed(context, enabled, |drivers, host| drivers.of(host).diagnose())?;
    let rests = RestReport::all(&CardRecords::all(pool));
    let (mut hints, mut cards) = (Hints::load(pool), SeenCards::new());
    let lacks_autostart = |(host, answer, _): &(Host, Answer<Diagnosis>, _)| {
        host.shared && answer.as_ref().is_ok_and(|it| !it.has_autostart)
    };
    let lacking = answers.iter().filter(|answer| lacks_autostart(answer)).count();
    if lacking > 0 {
        findings.ok(
            "autostart",
            format!(
                "`gpudibs autostart` would have {} take up your queue after a reboot",
                count(lacking, "host")
            ),
        );
    }
    let mut networks = Vec::new();
    for (host, answer, heard_at) in answers {
        findings.host = Some(host.name.clone());
        match answer {
            Ok(diagnosis) => {
                match &diagnosis.view {
                    Ok(view) => hints.note_view(&host.name, view),
                    Err(_) => hints.note_failure(&host.name, LastFailure::Silent),
                }
                match diagnosis.network.clone() {
                    Ok(network) => networks.extend(host.shared.then(|| (host.clone(), network))),
                    Err(why) => findings.problem(
                        Level::Warning,
                        "network",
                        why.to_string(),
                        "mend its `address` in pool.toml",
                    ),
                }
                diagnosis.site.iter().for_each(|site| findings.of_site(pool, &host, site));
                findings.of_host(&host, diagnosis, heard_at, &mut cards);
                for rest in rests.iter().filter(|rest| rest.host == host.name) {
                    let fix = format!(
                        "`gpudibs logs` shows why they failed; once that is mended: {}",
                        rest.command_to_end()
                    );
                    findings.problem(
                        Level::Warning,
                        "rest",
                        format!("GPU {} is {}", rest.gpu_index, rest.describe()),
                        fix,
                    );
                }
            }
            Err(error) => {
                hints.note_failure(&host.name, error.last_failure());
                let is_helper = error.is_fault()
                    || matches!(
                        error,
                        HostError::NoPool(_)
                            | HostError::OtherUser
                            | HostError::NoAnswer(_)
                            | HostError::Unfit { .. }
                    );
                findings.problem(
                    Level::Fault,
                    if is_helper { "helper" } else { "ssh" },
                    error.to_string(),
                    error.fix(&host),
                );
            }
        }
    }
    hints.save(pool);
    network::diagnose(context, &networks, findings)?;
    for host in disabled {
        findings.host = Some(host.name.clone());
        findings.ok("settings", host.disabled_reason());
    }
    Ok(())
}

impl Findings {
    fn of_host(&mut self, host: &Host, diagnosis: Diagnosis, heard_at: Timestamp, cards: &mut SeenCards) {
        self.ok("ssh", "logged in");
        if diagnosis.has_bash {
            self.ok("helper", "runs");
        } else {
            self.problem(Level::Fault, "helper", "bash is not installed", "install bash");
        }
        self.of_files(diagnosis.files);
        match diagnosis.view {
            Ok(view) => self.of_cards(host, &view, cards),
            Err(why) => {
                self.problem(Level::Fault, "driver", why.to_string(), HostError::Helper(why).fix(host))
            }
        }
        self.of_clock("its", diagnosis.clock, heard_at);
        self.of_logout(host, diagnosis.logout);
        self.of_error_log(diagnosis.errors);
    }

    fn of_site(&mut self, pool: &Pool, host: &Host, site: &Site) {
        let root = site.remote_root.to_string();
        self.ok("settings", format!("no shared disk, with its locks in {root}"));
        if !site.has_rsync {
            self.problem(
                Level::Fault,
                "rsync",
                "rsync is not installed there",
                format!("install rsync on {}", host.name),
            );
        }
        self.of_space(site.free_bytes, &format!("the disk of {root}"));
        synced::note_root(pool, host, &site.remote_root);
        let mut others = synced::roots_of_others(pool, host);
        let strangers = site.other_roots.iter().filter(|root| others.iter().all(|(_, known)| known != *root));
        others.extend(Vec::from_iter(strangers.map(|root| ("a job that runs there".into(), root.clone()))));
        for (who, theirs) in others.iter().filter(|(_, theirs)| *theirs != root) {
            self.problem(
                Level::Warning,
                "locks",
                format!("you do not share its locks with {who}: yours are in {root}, theirs in {theirs}"),
                "all must name one remote_root outside their homes, such as /var/lib/gpudibs",
            );
        }
    }

    fn of_cards(&mut self, host: &Host, view: &HostView, cards: &mut SeenCards) {
        let models: Vec<&str> = view.cards.iter().map(|card| card.gpu.model()).collect();
        let groups: Vec<String> =
            models.chunk_by(|a, b| a == b).map(|group| format!("{} × {}", group.len(), group[0])).collect();
        if groups.is_empty() {
            self.problem(
                Level::Warning,
                "driver",
                "it has no GPU",
                "none, if it is meant for jobs with --gpus 0",
            );
        } else {
            self.ok("driver", groups.join(", "));
        }
        for gpu in view.cards.iter().filter(|card| !card.excluded).map(|card| &card.gpu) {
            if let Some(fault) = gpu.fault.as_ref().filter(|_| !view.has_slices_of(gpu)) {
                let fix = if gpu.mig {
                    "make MIG slices on it, or turn MIG off".into()
                } else {
                    format!("reset or replace it, or set exclude_gpus = [{}] in pool.toml", gpu.index)
                };
                self.problem(
                    Level::Warning,
                    "driver",
                    format!("GPU {} is not handed out: {fault}", gpu.index),
                    fix,
                );
            }
        }
        let readable = view.cards.iter().filter(|card| card.gpu.fault.is_none());
        if let Some(twin) =
            readable.filter_map(|card| cards.insert(card.gpu.uuid.clone(), host.name.clone())).last()
        {
            self.problem(
                Level::Warning,
                "driver",
                format!("it has the same GPUs as {twin}, which is safe but counts them twice"),
                "keep one of the two names in hosts.txt",
            );
        }
    }

    fn of_logout(&mut self, host: &Host, risk: Option<LogoutRisk>) {
        let Some(risk) = risk else { return self.ok("logout", "jobs outlive a logout") };
        // Over ssh, the logout is the end of gpudibs's own connection.
        let is_fatal = risk != LogoutRisk::RemovesIpc && host.transport == Transport::Ssh;
        self.problem(
            if is_fatal { Level::Fault } else { Level::Warning },
            "logout",
            risk.to_string(),
            risk.fix(),
        );
    }
}
