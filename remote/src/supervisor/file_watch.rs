//! The supervisor's thread for the pool's files: its heartbeat, cancels, requests, and the record of a stop.

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use gpudibs_jobs::index::{self, Heartbeat};
use gpudibs_jobs::{Stop, files};
use gpudibs_pool::OrLog;

use super::control::Control;
use super::give_way::Askers;
use super::other_nodes::OtherNodes;
use super::requests::Requests;
use super::running_job::RunningJob;

const TICK: Duration = Duration::from_millis(500);
/// How often the attempt's folder is looked into without a flag, which an earlier release's `cancel` does not set.
const UNFLAGGED: Duration = Duration::from_secs(120);

pub enum Message {
    /// The supervisor has been called.
    Look,
    /// The sender is dropped once `stop.json` says this.
    Record(Stop, Sender<()>),
    Stopping,
}

/// Returns when the main thread drops its end of the channel.
pub fn run(job: &RunningJob, control: &Control, began: Instant, messages: &Receiver<Message>) {
    let (mut shown, mut looked, mut heartbeat) = (Instant::now(), Instant::now(), None);
    let (mut askers, mut requests) = (Askers::default(), Requests::new(job, control, began));
    let is_in_slurm = job.run.slurm_job_id.is_some();
    let mut other_nodes = OtherNodes::of(job);
    loop {
        let mut is_called = false;
        match messages.recv_timeout(TICK) {
            Err(RecvTimeoutError::Disconnected) => return,
            Ok(Message::Look) => is_called = true,
            Ok(Message::Record(stop, _done)) => {
                job.folder().record_stop(stop).or_log("record why a job is stopped");
            }
            // Without the file, `cancel` turns to `scancel`, and other nodes get KILL.
            Ok(Message::Stopping) if is_in_slurm => drop(job.attempt.dir.touch(files::STOPPING)),
            Ok(Message::Stopping) => {
                other_nodes
                    .as_ref()
                    .zip(control.stop())
                    .map(|(others, stop)| others.tell_of(stop).or_log("stop a job's other nodes"));
            }
            Err(RecvTimeoutError::Timeout) => {}
        }
        let is_due = shown.elapsed() >= index::HEARTBEAT_INTERVAL;
        if job.calls.is_some() && (is_called || is_due) {
            askers.answer(job, control, is_called).or_log("answer a request to give way");
        }
        // On NFS, asking for a file's size sends its new output to the server.
        job.output.logs_with_news().for_each(|log| drop(log.metadata()));
        // On a Slurm node, no ssh comes to tell of a cancel or a request.
        let mut is_to_look = is_called || is_in_slurm || looked.elapsed() > UNFLAGGED;
        if is_due {
            let is_flagged = heartbeat.as_ref().and_then(Heartbeat::beat);
            heartbeat.take_if(|_| is_flagged.is_none());
            is_to_look |= is_flagged != Some(false) || job.attempt.dir.is_local();
            shown = Instant::now();
        }
        if let Some(others) = &mut other_nodes {
            is_due.then(|| others.check_heartbeat().or_log("look for another node's heartbeat"));
            job.attempt.dir.refresh();
            if let Some(stop) = others.stop_due().or_log("look for another node's stop").flatten() {
                control.ask_to_stop(stop);
            }
        }
        if is_to_look {
            looked = Instant::now();
            if job.attempt.is_cancel_requested() {
                control.ask_to_stop(Stop::Cancel);
            } else if job.attempt.dir.has(files::END).unwrap_or(false) {
                // An end that this supervisor did not write means that the job was given up as lost.
                control.ask_to_stop(Stop::Signal);
            }
            requests.answer_all().or_log("answer a request");
        }
        if is_due && heartbeat.is_none() {
            heartbeat = job.heartbeat.keep_open(&job.pool).ok().flatten();
        }
    }
}
