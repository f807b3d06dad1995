//! Which of a node's cards a step gets. As on Slurm, a step that asks for a number of them has those to itself.

use std::io;
use std::os::unix::net::UnixDatagram;

use gpudibs_locks::machine_wide;
use gpudibs_pool::{digest, variables};

use super::tasks::Step;

const MASK: &str = "CUDA_VISIBLE_DEVICES";

pub struct StepCards {
    /// As the job's mask names them.
    cards: Vec<String>,
    /// While these are open, no other step gets the cards.
    held: Vec<UnixDatagram>,
}

impl StepCards {
    /// The cards that the caller sees.
    pub fn all() -> StepCards {
        let mask = std::env::var(MASK).unwrap_or_default();
        let cards = mask.split_terminator(',').map(String::from).collect();
        StepCards { cards, held: Vec::new() }
    }

    /// The step's cards on the caller's node, or `None` while other steps have too many.
    pub fn take(step: &Step, rank: usize) -> io::Result<Option<StepCards>> {
        let mut all = StepCards::all();
        let Some(wanted) = step.gpus_on(rank).map(|wanted| wanted.min(all.count())) else {
            return Ok(Some(all));
        };
        if step.overlaps {
            all.cards.truncate(wanted);
            return Ok(Some(all));
        }
        let node = [variables::JOB_ID, variables::HOST].map(|name| std::env::var(name).unwrap_or_default());
        let node = digest(node.join("/").as_bytes());
        // Two steps that took cards at once could each get half of what they need.
        let Some(_turn) = machine_wide::bind(&format!("step/{node}"))? else { return Ok(None) };
        let mut taken = StepCards { cards: Vec::new(), held: Vec::new() };
        for card in all.cards {
            if taken.count() < wanted
                && let Some(socket) = machine_wide::bind(&format!("step/{node}/{}", digest(card.as_bytes())))?
            {
                taken.cards.push(card);
                taken.held.push(socket);
            }
        }
        Ok((taken.count() == wanted).then_some(taken))
    }

    pub fn count(&self) -> usize {
        self.cards.len()
    }

    pub fn are_held(&self) -> bool {
        !self.held.is_empty()
    }

    /// The variables that show its cards to the task with this number on the node.
    pub fn masks_of_task(&self, local: usize, per_task: Option<usize>) -> Vec<(&'static str, String)> {
        let (before, count) = per_task.map_or((0, self.count()), |each| (local * each, each));
        vec![(MASK, Vec::from_iter(self.cards.iter().skip(before).take(count).map(String::as_str)).join(","))]
    }
}
