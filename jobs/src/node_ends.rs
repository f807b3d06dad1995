//! How a job across hosts ends. **The attempt's end is written only when every node has ended or is proved dead,** so a
//! retry never runs beside a living node.
//!
//! The first node that fails or is stopped links `nodes.d/stop.json`, which has the others stop. Each node's end is the
//! next record in `ends.d/`. Whoever adds the last one works out the attempt's end from them all.

use std::time::Duration;

use gpudibs_pool::{Pool, Result, Timestamp, duration, fault, record};
use serde::{Deserialize, Serialize};

use crate::{Attempt, End, Evidence, HostUse, Run, Status, Stop, failure_reason, files, settle};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FirstStop {
    pub rank: usize,
    pub cause: StopCause,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StopCause {
    /// A stop that means the same for every node, such as the time limit.
    Shared(Stop),
    Failure,
    /// The node's error says only that it has lost touch with another, whose own error may be yet to come.
    LostTouch,
    /// Another node has seen no heartbeat of this one for so long.
    Silence(Duration),
}

impl StopCause {
    pub fn of(stop: Stop) -> StopCause {
        match stop {
            Stop::Memory(_) | Stop::Signal | Stop::OtherNode => StopCause::Failure,
            stop => StopCause::Shared(stop),
        }
    }

    /// What each node stops for.
    pub fn into_stop(self) -> Stop {
        if let StopCause::Shared(stop) = self { stop } else { Stop::OtherNode }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeEnd {
    pub rank: usize,
    pub end: End,
    pub stop: Option<Stop>,
    /// It has failed with an error that only tells of another node.
    pub has_lost_touch: bool,
}

/// How well a node's end explains the attempt's. The first is the best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Relevance {
    Cancel,
    Requeue,
    /// A node that dies cannot say so, and is settled long after its neighbours have failed for want of it.
    Death,
    FirstStop,
    OwnFailure,
    Silence,
    LaterStop,
    LostTouch,
    StoppedForAnother,
    Nothing,
}

impl NodeEnd {
    pub fn judge(rank: usize, evidence: &Evidence, finished_at: Timestamp) -> NodeEnd {
        let end = End::judge(evidence, finished_at);
        let has_lost_touch =
            end.status == Status::Failed && failure_reason::tells_of_lost_peer(&evidence.stderr_tail);
        NodeEnd { rank, end, stop: evidence.stop.clone(), has_lost_touch }
    }

    /// Why the other nodes are to stop, if they are. After a warning they may still be saving.
    fn stop_cause(&self) -> Option<StopCause> {
        match &self.stop {
            Some(Stop::Warned(_)) => None,
            Some(stop) => Some(StopCause::of(stop.clone())),
            None if self.has_lost_touch => Some(StopCause::LostTouch),
            None => (self.end.status != Status::Completed).then_some(StopCause::Failure),
        }
    }

    fn relevance(&self, first: Option<&FirstStop>) -> Relevance {
        let own_cause = first.filter(|first| first.rank == self.rank).map(|first| &first.cause);
        match (&self.stop, self.end.status) {
            (Some(Stop::Cancel), _) => Relevance::Cancel,
            (Some(Stop::Requeue { .. }), _) => Relevance::Requeue,
            (None | Some(Stop::Signal), Status::Lost) => Relevance::Death,
            (Some(stop), _) if own_cause == Some(&StopCause::Shared(stop.clone())) => Relevance::FirstStop,
            (None | Some(Stop::Memory(_) | Stop::Signal), status)
                if status != Status::Completed && !self.has_lost_touch =>
            {
                Relevance::OwnFailure
            }
            _ if matches!(own_cause, Some(StopCause::Silence(_))) => Relevance::Silence,
            (Some(Stop::OtherNode), _) => Relevance::StoppedForAnother,
            (Some(_), _) => Relevance::LaterStop,
            (None, Status::Completed) => Relevance::Nothing,
            (None, _) => Relevance::LostTouch,
        }
    }
}

impl Attempt {
    pub fn first_stop(&self) -> Result<Option<FirstStop>> {
        self.dir.child(files::NODES)?.map_or(Ok(None), |nodes| record::read_final(&nodes, files::FIRST_STOP))
    }

    /// Asks all nodes to stop, unless that has been done.
    pub fn stop_nodes(&self, stop: &FirstStop) -> Result<()> {
        record::publish_once(&self.dir.ensure_child(files::NODES, 0o755)?, files::FIRST_STOP, stop).map(drop)
    }

    /// The ends of its nodes, in the order in which they were recorded.
    pub fn node_ends(&self) -> Result<Vec<NodeEnd>> {
        self.dir.refresh();
        let Some(folder) = self.dir.child(files::NODE_ENDS)? else { return Ok(Vec::new()) };
        (0..).map_while(|number: u32| record::read_final(&folder, &number.to_string()).transpose()).collect()
    }

    /// The ranks whose supervisors still have something to do: those without an end, or else the one that ended last.
    pub fn unfinished_ranks(&self, run: &Run) -> Result<Vec<usize>> {
        let ends = if run.spans_hosts() { self.node_ends()? } else { Vec::new() };
        let ranks =
            Vec::from_iter((0..run.parts().len()).filter(|rank| ends.iter().all(|end| end.rank != *rank)));
        Ok(if ranks.is_empty() { Vec::from_iter(ends.last().map(|last| last.rank)) } else { ranks })
    }

    /// The attempt's end, given those of all its nodes.
    pub fn end_of_nodes(&self, run: &Run, ends: &[NodeEnd]) -> Result<End> {
        let may_retry = self.current_spec()?.may_retry() && !self.is_cancel_requested();
        Ok(verdict(run, ends, self.first_stop()?.as_ref(), may_retry))
    }

    /// Records a node's end, unless it has one. Returns the ends so far, of which that is the last.
    fn add_node_end(&self, node: &NodeEnd) -> Result<Vec<NodeEnd>> {
        if let Some(cause) = node.stop_cause() {
            self.stop_nodes(&FirstStop { rank: node.rank, cause })?;
        }
        let (folder, mode, mut ends) =
            (self.dir.ensure_child(files::NODE_ENDS, 0o755)?, self.file_mode(), Vec::<NodeEnd>::new());
        while ends.last().is_none_or(|last| last.rank != node.rank) {
            let name = ends.len().to_string();
            let there = record::read_final(&folder, &name)?;
            ends.push(there.map_or_else(|| record::publish_once_with_mode(&folder, &name, node, mode), Ok)?);
        }
        folder.sync().map(|()| ends)
    }
}

/// Records that a node's processes are gone. If it is the last, this ends and concludes the attempt, and returns that
/// end. `is_late` says that the node has outlived its supervisor. Safe to repeat.
pub fn end_node(
    pool: &Pool,
    attempt: &Attempt,
    run: &Run,
    node: &NodeEnd,
    is_late: bool,
) -> Result<Option<End>> {
    let ends = attempt.add_node_end(node)?;
    if ends.len() < run.node_runs().len() && fault::point("await-nodes", attempt.dir.path()) {
        return Ok(None);
    }
    let end = match attempt.end()? {
        Some(end) => end,
        None => {
            let end = attempt.end_of_nodes(run, &ends)?;
            let ended_at = is_late.then_some(end.finished_at);
            end.with_artifact_error(settle::secure_results(pool, attempt, &attempt.spec()?, ended_at).err())
        }
    };
    settle::declare(pool, attempt, &end).map(Some)
}

/// The attempt's end, from those of all its nodes.
fn verdict(run: &Run, ends: &[NodeEnd], first: Option<&FirstStop>, may_retry: bool) -> End {
    let have_completed = ends.iter().all(|node| node.end.status == Status::Completed);
    let best = ends.iter().map(|node| (node.relevance(first), node)).min_by_key(|(relevance, _)| *relevance);
    let (relevance, node) = best.expect("the caller has just added an end");
    let lost = |why: String| End { retry: may_retry, ..End::declared(Status::Lost, why) };
    let end = match (relevance, first.map(|first| &first.cause)) {
        _ if have_completed => node.end.clone(),
        (Relevance::Silence, Some(StopCause::Silence(length))) => {
            lost(format!("its supervisor was silent for {}", duration::format(*length)))
        }
        (Relevance::StoppedForAnother, _) => {
            lost("it was stopped for another node, which has left no reason".into())
        }
        _ => node.end.clone(),
    };
    let blames_one_node = !have_completed
        && ![Relevance::Cancel, Relevance::Requeue, Relevance::FirstStop, Relevance::LaterStop]
            .contains(&relevance);
    let host = run.nodes().get(node.rank).map_or("", |node| &node.host);
    End {
        reason: end
            .reason
            .map(|why| if blames_one_node { format!("node {} ({host}): {why}", node.rank) } else { why }),
        node: blames_one_node.then_some(node.rank),
        finished_at: ends.iter().map(|node| node.end.finished_at).fold(end.finished_at, Timestamp::max),
        host_use: ends.iter().filter_map(|node| node.end.host_use).reduce(HostUse::with_other_node),
        ..end
    }
}
