//! What each host had when it was last asked. Hints decide only whom to ask first, so a wrong,
//! stale or missing one costs time and nothing else.
//!
//! They share one file, so that reading them costs the same in a pool of any size.

use std::collections::BTreeMap;

use gpudibs_policy::{Amount, Arch, Card, Gpu, HostView, Resources, Rules, Vendor};
use serde::{Deserialize, Serialize};

use crate::{Host, Pool, Settings, Timestamp, account, record};

const FILE: &str = "last-seen.json";

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Hints {
    hosts: BTreeMap<String, Hint>,
    #[serde(skip)]
    changed: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Hint {
    /// `None` until the host has been probed.
    cards: Option<Vec<Alike>>,
    /// The indices of cards that were in use outside gpudibs, or often are.
    pub busy: Vec<u32>,
    /// All its processors and memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    size: Option<Amount>,
    #[serde(skip_serializing_if = "Option::is_none")]
    arch: Option<Arch>,
    /// By user, since keys and start-up files differ between users.
    #[serde(rename = "lapses")]
    last_failures: BTreeMap<String, (LastFailure, Timestamp)>,
}

/// Cards that differ only in index and UUID, which keeps the file short.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Alike {
    /// The first of the cards, as it is with nothing running on it.
    first: Gpu,
    /// The UUIDs of those that follow it.
    next: Vec<String>,
}

/// How a host last failed for this user, the mildest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LastFailure {
    /// A host that was asked later answered sooner.
    Slow,
    Silent,
    /// sshd blocks an address after a few failed logins, so these are not repeated lightly.
    LoginRefused,
}

impl Hints {
    pub fn load(pool: &Pool) -> Hints {
        pool.hints().and_then(|dir| record::read(&dir, FILE)).ok().flatten().unwrap_or_default()
    }

    pub fn get(&self, host: &str) -> Option<&Hint> {
        self.hosts.get(host)
    }

    pub fn knows(&self, host: &str) -> bool {
        self.get(host).is_some_and(|hint| hint.cards.is_some())
    }

    pub fn gpus(&self, host: &str) -> impl Iterator<Item = Gpu> {
        self.kinds(host).flat_map(|Alike { first, next }| {
            let uuids = (0..).zip([&first.uuid].into_iter().chain(next));
            uuids.map(|(at, uuid)| Gpu {
                index: first.index.saturating_add(at),
                uuid: uuid.clone(),
                ..first.clone()
            })
        })
    }

    /// The host as it would be with nothing running on it.
    pub fn view(&self, host: &Host) -> Option<HostView> {
        let card =
            |gpu: Gpu| Card { excluded: host.exclude_gpus.contains(&gpu.index), gpu, ..Card::default() };
        self.knows(&host.name).then(|| HostView {
            cards: self.gpus(&host.name).map(card).collect(),
            free_cores: 1,
            arch: self.get(&host.name).and_then(|hint| hint.arch),
            resources: self.get(&host.name).and_then(|hint| hint.size).map(|total| Resources {
                total,
                promised: Amount::default(),
                spare_memory_mb: i64::MAX,
            }),
            ..HostView::default()
        })
    }

    /// The pool's rules, given the hardware that it is known to have.
    pub fn rules(&self, settings: &Settings) -> Rules {
        self.rules_with(settings, &HostView::default())
    }

    /// As [`Hints::rules`], on a host that knows itself. Reads the hints only if that host has no usual hardware.
    pub fn rules_on(pool: &Pool, own: &HostView) -> Rules {
        let (rules, gpus) = (&pool.settings.select, || own.cards.iter().map(|card| &card.gpu));
        if rules.for_archs(own.arch.as_slice()).for_cards(gpus()) == *rules {
            return rules.clone();
        }
        Hints::load(pool).rules_with(&pool.settings, own)
    }

    fn rules_with(&self, settings: &Settings, own: &HostView) -> Rules {
        // A host whose type is not known yet may well have the usual one.
        let arch = |host: &Host| self.get(&host.name).and_then(|hint| hint.arch).unwrap_or(Arch::X86_64);
        let gpus = self.samples(settings).chain(own.cards.iter().map(|card| &card.gpu));
        settings.select.for_archs(&Vec::from_iter(settings.hosts.iter().map(arch))).for_cards(gpus)
    }

    /// Whether any host is known to have a card of that vendor, be it enabled or not.
    pub fn has_vendor(&self, settings: &Settings, vendor: Vendor) -> bool {
        settings
            .hosts
            .iter()
            .flat_map(|host| self.kinds(&host.name))
            .any(|alike| alike.first.vendor == vendor)
    }

    /// The host's last failure, and its time. One that is dated in the future would never grow old, and is ignored.
    pub fn last_failure(&self, host: &str) -> Option<(LastFailure, Timestamp)> {
        let last_failure = self.get(host)?.last_failures.get(&account::my_name()).copied();
        last_failure.filter(|(_, at)| at.since(Timestamp::now()).as_secs() < 60)
    }

    pub fn note_view(&mut self, host: &str, view: &HostView) {
        let outside = view.cards.iter().filter(|card| {
            let is_restless = card.advice.is_some_and(|advice| advice.score < 99);
            card.hold.is_none() && card.sharers.is_empty() && (!card.is_idle() || is_restless)
        });
        self.update(host, |hint| {
            let kinds: &mut Vec<Alike> = hint.cards.insert(Vec::new());
            for gpu in view.cards.iter().map(|card| Gpu {
                nvlinks: Vec::new(),
                pci_path: None,
                rocr_index: None,
                ..card.gpu.emptied()
            }) {
                let follows = |Alike { first, next }: &Alike| {
                    let index = first.index.saturating_add(next.len() as u32 + 1);
                    gpu == Gpu { index, uuid: gpu.uuid.clone(), ..first.clone() }
                };
                match kinds.last_mut().filter(|last| follows(last)) {
                    Some(last) => last.next.push(gpu.uuid),
                    None => kinds.push(Alike { first: gpu, next: Vec::new() }),
                }
            }
            hint.size = view.resources.map(|resources| resources.total);
            hint.arch = view.arch;
            hint.busy = outside.map(|card| card.gpu.index).collect();
        });
        self.note_answer(host);
    }

    pub fn note_answer(&mut self, host: &str) {
        self.update(host, |hint| {
            hint.last_failures.remove(&account::my_name());
        });
    }

    pub fn note_failure(&mut self, host: &str, last_failure: LastFailure) {
        self.update(host, |hint| {
            hint.last_failures.insert(account::my_name(), (last_failure, Timestamp::now()));
        });
    }

    /// Merges the changed hosts into the current file. A failure to save is ignored.
    pub fn save(&mut self, pool: &Pool) {
        if self.changed.is_empty() {
            return;
        }
        let mut merged = Hints::load(pool);
        for host in self.changed.drain(..) {
            merged.hosts.extend(self.hosts.get(&host).cloned().map(|hint| (host, hint)));
        }
        // Hints decide only which host to ask first, so losing an update costs only time.
        let _ = pool.hints().and_then(|dir| dir.replace_unsynced(FILE, &record::encode(&merged)));
    }

    fn kinds(&self, host: &str) -> impl Iterator<Item = &Alike> + use<'_> {
        self.get(host).and_then(|hint| hint.cards.as_ref()).into_iter().flatten()
    }

    /// One card of each kind on each enabled host.
    fn samples<'a>(&'a self, settings: &'a Settings) -> impl Iterator<Item = &'a Gpu> {
        let hosts = settings.hosts.iter().filter(|host| host.enabled);
        hosts.flat_map(|host| self.kinds(&host.name)).map(|alike| &alike.first)
    }

    fn update(&mut self, host: &str, change: impl FnOnce(&mut Hint)) {
        let hint = self.hosts.entry(host.into()).or_default();
        let before = hint.clone();
        change(hint);
        if *hint != before {
            self.changed.push(host.into());
        }
    }
}
