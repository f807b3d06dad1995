//! Which of a node's cards a step gets. As on Slurm, a step that asks for a number of them has those to itself.

use std::io;
use std::os::unix::net::UnixDatagram;

use gpudibs_locks::machine_wide;
use gpudibs_pool::{digest, variables};

use crate::masks::Masks;

pub struct StepCards {
    masks: Masks,
    /// While these are open, no other step gets the cards.
    held: Vec<UnixDatagram>,
}

impl StepCards {
    /// The step's cards on the caller's node, or `None` while other steps have too many. A step that asks for no
    /// number shares them all.
    pub fn take(asked: Option<usize>, overlaps: bool) -> io::Result<Option<StepCards>> {
        let all = Masks::inherited();
        let wanted = asked.unwrap_or(usize::MAX).min(all.cards.len());
        if overlaps || asked.is_none() || wanted == 0 {
            return Ok(Some(StepCards {
                masks: all.with_cards(all.cards[..wanted].into()),
                held: Vec::new(),
            }));
        }
        let node = [variables::JOB_ID, variables::HOST].map(|name| std::env::var(name).unwrap_or_default());
        let node = digest(node.join("/").as_bytes());
        // Two steps that took cards at once could each get half of what they need.
        let Some(_turn) = machine_wide::bind(&format!("step/{node}"))? else { return Ok(None) };
        let (mut cards, mut held) = (Vec::new(), Vec::new());
        for card in &all.cards {
            if cards.len() < wanted
                && let Some(socket) = machine_wide::bind(&format!("step/{node}/{}", digest(card.as_bytes())))?
            {
                cards.push(card.clone());
                held.push(socket);
            }
        }
        Ok((cards.len() == wanted).then(|| StepCards { masks: all.with_cards(cards), held }))
    }

    pub fn are_held(&self) -> bool {
        !self.held.is_empty()
    }

    /// The variables that show its cards to the task with this number on the node.
    pub fn masks_of_task(&self, local: usize, per_task: Option<usize>) -> Vec<(&'static str, String)> {
        let (before, count) = per_task.map_or((0, usize::MAX), |each| (local * each, each));
        self.masks.with_cards(self.masks.cards.iter().skip(before).take(count).cloned().collect()).variables()
    }
}
