//! `rounds.d/`: how the hosts of a job across hosts agree to start it, through files alone.
//!
//! `<round>.<slot>` is a host's **offer** of cards that it has locked and verified, and `<round>` is the round's one
//! **decision**. Each is made by `link`, and found by its name. A round has as many slots as the job has nodes, and the
//! next round opens only after an *off*.
//!
//! - An offerer keeps its cards until its round is decided. One that tires decides *off*, and obeys what it reads back.
//! - A *go* holds the claim. Those whom it lists link that claim, and run only if it stands, so a cancel wins or loses
//!   for all of them.

use std::time::Duration;

use gpudibs_policy::{Network, interfaces_to_meet_on};
use gpudibs_pool::{Dir, Result, Timestamp, record};
use serde::{Deserialize, Serialize};

use crate::{Attempt, Claim, Claimant, NodeRun, Run, files, numbered};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeOffer {
    pub token: String,
    /// The same for two names of one machine.
    pub machine: String,
    pub network: Network,
    pub port: u16,
    pub run: Run,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "decision", rename_all = "snake_case")]
pub enum RoundDecision {
    Go {
        claim: Box<Claim>,
    },
    /// With a fault that a further round would meet again, if there is one.
    Off {
        fault: Option<String>,
    },
}

impl RoundDecision {
    pub const OFF: RoundDecision = RoundDecision::Off { fault: None };
}

pub enum Offered {
    Listed,
    /// The round has all the offers that it needs.
    TooLate,
    /// This machine has made an offer already, as the host of this name.
    Twice(String),
}

pub struct Round {
    pub number: u32,
    folder: Dir,
}

impl Attempt {
    /// The round that takes offers, or else the one that has decided *go*.
    pub fn open_round(&self) -> Result<Round> {
        let (count, last) = numbered::last(&self.dir, files::ROUNDS)?;
        self.round(count - u32::from(matches!(last, Some(RoundDecision::Go { .. }))))
    }

    pub fn round(&self, number: u32) -> Result<Round> {
        Ok(Round { number, folder: self.dir.ensure_child(files::ROUNDS, 0o755)? })
    }

    /// As [`Attempt::claimant`], but first links the claim of a *go* whose supervisors have not done so.
    pub fn claimant_after_go(&self) -> Result<Option<Claimant>> {
        match self.claimant()? {
            None => match numbered::last(&self.dir, files::ROUNDS)?.1 {
                Some(RoundDecision::Go { claim }) => Ok(Some(self.try_claim(&claim)?.by)),
                _ => Ok(None),
            },
            claimant => Ok(claimant),
        }
    }
}

impl Round {
    /// How long an offerer waits for the others.
    pub const PATIENCE: Duration = Duration::from_secs(8);

    pub fn decision(&self) -> Result<Option<RoundDecision>> {
        self.folder.refresh();
        record::read_final(&self.folder, &self.number.to_string())
    }

    /// Returns the decision that stands, which is another if that came first.
    pub fn decide(&self, decision: &RoundDecision) -> Result<RoundDecision> {
        record::publish_once(&self.folder, &self.number.to_string(), decision)
    }

    /// Links the offer into the first free slot of `nodes`.
    pub fn offer(&self, offer: &NodeOffer, nodes: usize) -> Result<Offered> {
        let mut slots = (0..nodes).map(|slot| self.slot(slot));
        slots.try_fold(Offered::TooLate, |outcome, slot| {
            let Offered::TooLate = outcome else { return Ok(outcome) };
            let there = record::read_final(&self.folder, &slot)?;
            let there = there.map_or_else(|| record::publish_once(&self.folder, &slot, offer), Ok)?;
            Ok(match there {
                NodeOffer { token, .. } if token == offer.token => Offered::Listed,
                NodeOffer { machine, run, .. } if machine == offer.machine => {
                    Offered::Twice(run.host().into())
                }
                _ => Offered::TooLate,
            })
        })
    }

    /// What the offers so far call for. `None` while there are fewer than `nodes`, and all of them are sound.
    pub fn due_decision(&self, nodes: usize) -> Result<Option<RoundDecision>> {
        let (mut offers, mut times) = (Vec::new(), Vec::new());
        for slot in (0..nodes).map(|slot| self.slot(slot)) {
            let Some(offer) = record::read_final::<NodeOffer>(&self.folder, &slot)? else { break };
            times.extend(self.folder.stat(&slot)?.map(|stat| stat.modified));
            offers.push(offer);
        }
        // An offerer that lived would have called the round off by the time of such a late offer.
        let is_stale = times
            .first()
            .zip(times.last())
            .is_some_and(|(first, last)| last.since(*first) > Round::PATIENCE * 2);
        let is_dead = |offer: &NodeOffer| offer.run.holder.has_lost_supervisor();
        let is_outdated = offers.windows(2).any(|pair| pair[0].run.revision() != pair[1].run.revision());
        Ok(match () {
            () if is_stale || is_outdated || offers.iter().any(is_dead) => Some(RoundDecision::OFF),
            () => (offers.len() == nodes).then(|| go(offers)),
        })
    }

    pub fn is_full(&self, nodes: usize) -> Result<bool> {
        self.folder.has(&self.slot(nodes - 1))
    }

    fn slot(&self, slot: usize) -> String {
        format!("{}.{slot}", self.number)
    }
}

/// The ranks follow the hosts' names.
fn go(mut offers: Vec<NodeOffer>) -> RoundDecision {
    offers.sort_by(|a, b| a.run.host().cmp(b.run.host()));
    let interfaces = match interfaces_to_meet_on(&Vec::from_iter(offers.iter().map(|offer| &offer.network))) {
        Ok(interfaces) => interfaces,
        Err(at) => {
            let fault = format!(
                "{} has no network address; give it an `address` in pool.toml",
                offers[at].run.host()
            );
            return RoundDecision::Off { fault: Some(fault) };
        }
    };
    let (token, mut first) = (offers[0].token.clone(), offers[0].run.clone());
    first.started_at = Timestamp::now();
    let node = |(NodeOffer { token, port, run, .. }, interface)| NodeRun { token, interface, port, run };
    let run = first.with_node_runs(offers.into_iter().zip(interfaces).map(node).collect());
    RoundDecision::Go { claim: Claim { token, by: Claimant::Run(run) }.into() }
}
