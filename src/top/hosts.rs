//! Asking every host again and again, each in the one session that it has.

use std::collections::BTreeMap;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use gpudibs_policy::{Needs, Sample};
use gpudibs_pool::{Hints, Host, Timestamp, load_history};

use super::News;
use crate::context::Context;
use crate::failure::Result;
use crate::overview::nodes;
use crate::overview::{self, HostReport};
use crate::sessions::Sessions;
use crate::ssh::Trouble;

/// How many minutes a sparkline can show.
pub const MINUTES: i64 = 60;
/// How long a host that has let us down is left in peace.
const RESPITE: Duration = Duration::from_secs(20);

/// For each card by its UUID, its load in tenths in each minute that has a sample.
pub type Loads = BTreeMap<String, BTreeMap<i64, u8>>;

pub struct Update {
    pub report: HostReport,
    pub loads: Loads,
}

pub fn watch(context: &Context, hosts: &[Host], interval: Duration, news: &Sender<News>) -> Result<()> {
    if context.is_slurm() {
        return watch_slurm(context, hosts, interval, news);
    }
    let (pool, mut sessions) = (&context.pool, Sessions::new(context)?);
    let rules = Hints::load(pool).rules(&pool.settings);
    // When each may be asked next: not while it owes an answer, and never after a refused login.
    let mut due = vec![Some(Instant::now()); hosts.len()];
    let mut is_new = vec![true; hosts.len()];
    loop {
        let began = Instant::now();
        for (host, due) in hosts.iter().zip(&mut due) {
            due.take_if(|due| *due <= began).inspect(|_| sessions.ask(host, overview::survey_request()));
        }
        while let Some(left) = interval.checked_sub(began.elapsed()) {
            let Some((name, answer)) = sessions.next(left) else { continue };
            let Some(at) = hosts.iter().position(|host| host.name == name) else { continue };
            let (view, now) = (overview::view_in(answer), Timestamp::now());
            due[at] = match &view {
                Err(Trouble::LoginRefused(_)) => None,
                Ok(_) | Err(Trouble::Dropped(_) | Trouble::Fault(_)) => Some(began),
                Err(_) => Some(Instant::now() + RESPITE),
            };
            let mut loads =
                if std::mem::take(&mut is_new[at]) { recorded(context, &name, now) } else { Loads::new() };
            for card in view.iter().flat_map(|view| &view.cards) {
                let sample = Sample::of(card).map(|sample| (now.minute(), sample.tenths));
                loads.entry(card.gpu.uuid.clone()).or_default().extend(sample);
            }
            let seen = view.map(|view| (view, now)).map_err(|trouble| trouble.to_string());
            let update = Update { report: HostReport::new(pool, &hosts[at], seen, &rules), loads };
            if news.send(News::Host(at, update.into())).is_err() {
                return Ok(());
            }
        }
    }
}

fn watch_slurm(context: &Context, hosts: &[Host], interval: Duration, news: &Sender<News>) -> Result<()> {
    let update = |report: HostReport| {
        let at = hosts.iter().position(|host| host.name == report.host)?;
        Some(News::Host(at, Update { report, loads: Loads::new() }.into()))
    };
    loop {
        let items = match nodes::reports(&context.pool, &Needs::default()) {
            Ok(reports) => reports.into_iter().filter_map(update).collect(),
            Err(failure) => vec![News::Message(failure.message)],
        };
        if items.into_iter().any(|item| news.send(item).is_err()) {
            return Ok(());
        }
        std::thread::sleep(interval);
    }
}

fn recorded(context: &Context, host: &str, now: Timestamp) -> Loads {
    let minutes = now.minute() - MINUTES..now.minute();
    let by_minute = |samples: Vec<Option<Sample>>| {
        minutes.clone().zip(samples).filter_map(|(minute, sample)| Some((minute, sample?.tenths))).collect()
    };
    let cards = load_history::read(&context.pool, host, minutes.clone());
    cards.into_iter().map(|(uuid, samples)| (uuid, by_minute(samples))).collect()
}
