//! Checking a list of drafts, and submitting it as a batch.
//!
//! The first jobs are launched like any other, so that they get the best cards. Once one has had to
//! queue, those that need the same only get their tickets, which takes no ssh.

use std::time::{Duration, Instant};

use gpudibs_jobs::environment::Environment;
use gpudibs_jobs::{Attempt, Batch, Dependency, JobId, JobOutcome, Named, Spec, Ticket};
use gpudibs_policy::{Needs, count};
use gpudibs_pool::{Hints, OsText, account};
use serde_json::json;

use super::artifact_paths::ArtifactPaths;
use super::{Draft, Ledger, Standing};
use crate::context::Context;
use crate::failure::{Failure, Kind, Result};
use crate::faults::Faults;
use crate::job::{Job, JobStream, command_line, describe_params};
use crate::publish::{self, Depositor, Patience};
use crate::request::{BatchOptions, Resolver};
use crate::slurm::Outbox;
use crate::snapshot::Snapshots;
use crate::table::{Table, cell};
use crate::{interrupt, launch, output, runners};

/// Jobs that end at once never fill the pool, and must not all pay for a launch.
const MOST_LAUNCHES: usize = 32;
/// How often the runners are looked after while tickets are being written.
const TELL_RUNNERS: Duration = Duration::from_secs(1);

/// The batch that the jobs are to join.
pub struct BatchPlan {
    pub id: String,
    pub name: String,
    pub options: BatchOptions,
    /// For a job file with a path: the id of the batch that is known by that.
    pub source: Option<String>,
}

/// Jobs that need the same, and what is known of their chances.
struct Class {
    needs: Needs,
    workdir: OsText,
    /// The hosts that have seen that workdir.
    heard: Vec<String>,
    has_queued: bool,
}

pub struct Submitter<'a> {
    context: &'a Context,
    drafts: &'a [Draft],
    plan: BatchPlan,
    ledger: Ledger,
    resolver: Resolver<'a>,
    snapshots: Snapshots<'a>,
    classes: Vec<Class>,
    launches: usize,
    depositor: Depositor<'a>,
}

impl<'a> Submitter<'a> {
    /// Finds every fault that can be found without a host, and adds those already in `faults`.
    pub fn check(
        context: &'a Context,
        drafts: &'a [Draft],
        plan: BatchPlan,
        mut faults: Faults,
    ) -> Result<Submitter<'a>> {
        let batch = Batch::open(&context.pool, &account::my_name(), &plan.id)?;
        let ledger =
            Ledger::read(&context.pool, batch.as_ref(), drafts, plan.source.as_deref(), &mut faults)?;
        let (resolver, snapshots) = (Resolver::new(context), Snapshots::new(&context.pool));
        let mut submitter = Submitter {
            context,
            drafts,
            plan,
            ledger,
            resolver,
            snapshots,
            classes: Vec::new(),
            launches: 0,
            depositor: Depositor::new(&context.pool),
        };
        let mut artifact_paths = ArtifactPaths::default();
        for at in submitter.pending() {
            let checked = submitter.resolve(at).and_then(|(spec, _)| {
                submitter.snapshots.check(drafts[at].options.snapshot, &spec)?;
                let takes_turns = submitter.plan.options.max_running == Some(1);
                if takes_turns { Ok(()) } else { artifact_paths.add(&spec) }
            });
            faults.note(drafts[at].origin.as_deref(), checked);
        }
        faults.into_result()?;
        Ok(submitter)
    }

    /// The positions of the drafts that are yet to be submitted.
    pub fn pending(&self) -> Vec<usize> {
        (0..self.drafts.len())
            .filter(|&at| !matches!(self.ledger.drafts[at].0, Standing::Submitted(_)))
            .collect()
    }

    /// Asks the hosts, once for each kind of job, whether any could ever run it.
    fn vet(&mut self, pending: &[usize]) -> Result<()> {
        let mut faults = Faults::default();
        for &at in pending {
            let (spec, _) = self.resolve(at)?;
            if self.classes.iter().all(|class| class.needs != spec.needs) {
                let heard = match launch::vet(self.context, &spec) {
                    Err(failure) if failure.kind != Kind::Usage => return Err(failure),
                    outcome => faults.note(self.drafts[at].origin.as_deref(), outcome).unwrap_or_default(),
                };
                self.classes.push(Class {
                    needs: spec.needs,
                    workdir: spec.workdir.path,
                    heard,
                    has_queued: false,
                });
            }
        }
        faults.into_result()
    }

    pub fn dry_run(mut self, most: usize) -> Result<()> {
        let pending: Vec<usize> = self.pending().into_iter().take(most).collect();
        self.vet(&pending)?;
        let mut forecast = launch::Forecast::new(self.context, self.plan.options.max_running)?;
        let (mut table, mut objects) = (Table::new(&["NAME", "WHERE", "PARAMETERS", "COMMAND"]), Vec::new());
        for &at in &pending {
            let ((spec, _), draft) = (self.resolve(at)?, &self.drafts[at]);
            let must_wait = draft.options.hold
                || !draft.after.is_empty()
                || !spec.after.is_empty()
                || spec.not_before.is_some();
            let (host, gpus) = forecast
                .place(&spec)
                .filter(|_| !must_wait)
                .inspect(|place| forecast.take(place, &spec))
                .unzip();
            let replaces = matches!(self.ledger.drafts[at].0, Standing::Outdated(_));
            if self.context.json {
                let params: serde_json::Map<_, _> =
                    spec.params.iter().map(|(key, value)| (key.clone(), json!(value))).collect();
                objects.push(json!({"job_name": spec.job_name, "command": command_line(&spec), "params": params, "host": host, "gpu_indices": gpus, "replaces": replaces}));
            } else {
                let place = host
                    .zip(gpus)
                    .map_or("queue".into(), |(host, gpus)| crate::job::short_place(&host, gpus));
                let name =
                    if replaces { format!("{} (changed)", spec.job_name) } else { spec.job_name.clone() };
                table.row([
                    cell(name),
                    cell(place),
                    cell(describe_params(&spec.params)),
                    cell(command_line(&spec)),
                ]);
            }
        }
        self.ledger.dropped.iter().for_each(|job| {
            output::say(format!("would withdraw {}: it is no longer in the file", job.label()))
        });
        if self.context.json {
            return output::json(&json!({"dry_run": true, "batch": self.plan.name, "jobs": objects}));
        }
        table.print()?;
        output::say(format!(
            "would submit {} to the batch {}{}",
            count(pending.len(), "job"),
            self.plan.name,
            self.others(pending.len())
        ));
        Ok(())
    }

    /// Submits at most `most` jobs, prints their ids, and returns how many they were.
    pub fn submit(mut self, most: usize) -> Result<usize> {
        let (context, pool) = (self.context, &self.context.pool);
        let mut pending = self.pending();
        // A job that is withdrawn must be replaced now, and so must all that comes before it.
        let last_outdated =
            pending.iter().rposition(|&at| matches!(self.ledger.drafts[at].0, Standing::Outdated(_)));
        pending.truncate(most.max(last_outdated.map_or(0, |last| last + 1)));
        self.vet(&pending)?;
        let mut stream = JobStream::open(context.json)?;
        let batch = Batch::ensure(pool, &self.plan.id, &self.plan.name, self.plan.options.max_running)?;
        if !pending.is_empty() {
            batch.unseal()?;
            batch.close_names()?;
            runners::replace_outdated(context)?;
        }
        self.ledger.withdraw(pool, self.drafts)?;

        interrupt::catch();
        let progress = output::progress("submitting", pending.len());
        let (mut tickets, mut told_at, mut done): (Vec<Ticket>, Option<Instant>, usize) = Default::default();
        let mut outbox = Outbox::new(context);
        let mut deferrals = Vec::new();
        let mut accept = |job: &Job| {
            deferrals.extend(job.spec.slurm.as_ref().and_then(|_| job.attempt.deferral()));
            done += 1;
            progress.inc(1);
            // Whoever reads the ids may stop, and the rest of the jobs are still wanted.
            let _ = output::above(&progress, || stream.push(job));
        };
        let outcome = pending.iter().try_for_each(|&at| {
            if interrupt::is_pressed() {
                return Err(Failure::new(Kind::Interrupted, "interrupted"));
            }
            let Some((job, ticket)) = self.submit_one(&batch, at)? else { return Ok(()) };
            if context.is_slurm() {
                return outbox.push(job).map(|sent| sent.iter().for_each(&mut accept));
            }
            accept(&job);
            if let Some(ticket) = ticket.filter(|ticket| {
                !ticket.held
                    && tickets.iter().all(|known| {
                        known.needs != ticket.needs || known.after.is_empty() != ticket.after.is_empty()
                    })
            }) {
                tickets.push(ticket);
                told_at = None;
            }
            if !tickets.is_empty() && told_at.is_none_or(|time| time.elapsed() > TELL_RUNNERS) {
                runners::start_missing(context, &Hints::load(pool), &tickets);
                told_at = Some(Instant::now());
            }
            Ok(())
        });
        let outcome = outbox.flush().map(|sent| sent.iter().for_each(accept)).and(outcome);
        progress.finish_and_clear();
        if !tickets.is_empty() {
            runners::tell(context, &tickets, Vec::new())?;
        }
        let _ = stream.close();
        output::say(format!(
            "submitted {} to the batch {}{}",
            count(done, "job"),
            self.plan.name,
            self.others(done)
        ));
        if let Some(why) = deferrals.first() {
            output::say(format!(
                "  the pool keeps {}, to be sent as room comes: {why}",
                count(deferrals.len(), "job")
            ));
        }
        outcome?;
        if self.pending().is_empty() && (done > 0 || batch.seal()?.is_none()) {
            self.plan.options.seal(pool, &batch)?;
        }
        if done > 0 {
            output::say(format!(
                "  follow it: gpudibs ls --batch {}",
                String::from_utf8_lossy(&gpudibs_pool::text::quote(&self.plan.name))
            ));
        }
        Ok(done)
    }

    /// `None` if another run of the file has seen to it. The ticket comes back if no runner knows of it.
    fn submit_one(&mut self, batch: &Batch, at: usize) -> Result<Option<(Job, Option<Ticket>)>> {
        let (draft, pool) = (&self.drafts[at], &self.context.pool);
        let (mut spec, environment) = self.resolve(at)?;
        let mut is_mine = true;
        if let Some((name, fingerprint)) = &draft.identity {
            let stands = match &self.ledger.drafts[at] {
                (Standing::Unfinished(job), _) => job.clone(),
                (_, count) => {
                    batch
                        .take_name(
                            name,
                            *count,
                            &Named {
                                job: spec.job_id.clone(),
                                fingerprint: fingerprint.clone(),
                                source: self.plan.source.clone(),
                            },
                        )?
                        .job
                }
            };
            is_mine = stands == spec.job_id || matches!(self.ledger.drafts[at].0, Standing::Unfinished(_));
            spec.job_id = stands;
        }
        self.ledger.drafts[at].0 = Standing::Submitted(spec.job_id.clone());
        spec.after.extend(draft.after.iter().filter_map(|&(other, must_complete)| {
            Some(Dependency { job: self.existing(batch, other)?, must_complete })
        }));
        spec.batch = Some(batch.membership(self.plan.options.max_running));
        // Whoever took the name may be about to publish the job, or may have died. Publishing it twice
        // does no harm, and what depends on it needs it to exist.
        if !is_mine
            && Attempt::open(&pool.jobs()?, &spec.id())?
                .is_some_and(|attempt| publish::is_seen_to(pool, &attempt))
        {
            return Ok(None);
        }
        self.snapshots.take(draft.options.snapshot, &mut spec, &environment)?;

        let class = self.classes.iter_mut().find(|class| class.needs == spec.needs);
        let patience = if draft.options.hold { Patience::Hold } else { Patience::Queue };
        let may_start = is_mine
            && patience == Patience::Queue
            && draft.after.is_empty()
            && self.launches < MOST_LAUNCHES
            && !self.context.is_slurm();
        let submitted = match class {
            Some(class) if may_start && !class.has_queued && class.workdir == spec.workdir.path => {
                self.launches += 1;
                let job = launch::launch(self.context, &spec, &environment, patience)?;
                class.has_queued = job.is_queued();
                (job, None)
            }
            class => {
                let heard = class
                    .filter(|class| class.workdir == spec.workdir.path)
                    .map(|class| class.heard.clone())
                    .unwrap_or_default();
                let ticket = Ticket { held: draft.options.hold, workdir_seen_by: heard, ..Ticket::of(&spec) };
                (self.depositor.deposit(batch, &spec, &environment, &ticket)?, Some(ticket))
            }
        };
        Ok(is_mine.then_some(submitted))
    }

    /// The job of an earlier draft, unless an earlier release has pruned it, which kept no outcome.
    fn existing(&self, batch: &Batch, at: usize) -> Option<JobId> {
        let Standing::Submitted(job) = &self.ledger.drafts[at].0 else { return None };
        let lacks_outcome =
            || matches!(JobOutcome::read(&self.context.pool, &account::my_name(), job), Ok(None));
        (!(batch.was_pruned(job).unwrap_or(false) && lacks_outcome())).then(|| job.clone())
    }

    fn resolve(&mut self, at: usize) -> Result<(Spec, Environment)> {
        let draft = &self.drafts[at];
        let (spec, environment) =
            draft.options.filled(&draft.point)?.resolve(&mut self.resolver, &draft.point)?;
        let sweep =
            (!draft.point.is_empty()).then(|| draft.entry.as_deref().unwrap_or(&self.plan.name).into());
        Ok((Spec { sweep, ..spec }, environment))
    }

    /// What there is to say about the drafts that are not among `these`.
    fn others(&self, these: usize) -> String {
        match self.drafts.len() - these {
            0 => String::new(),
            others => format!("; the other {others} are submitted already, or left for later"),
        }
    }
}
