//! What a user does, on the in-memory back end.

mod pool;

use gpudibs_jobs::{Batch, Tickets};

use self::pool::TestPool;
use crate::backend::DryRun;
use crate::batch::{BatchPlan, Prospect, Submitter};
use crate::failure::Result;
use crate::request::BatchOptions;
use crate::resolve::Resolver;
use crate::retry::RetryOptions;
use crate::stale::classify_stale;
use crate::{Change, Client, Job, JobRequest, Status, publish};

fn job() -> JobRequest {
    JobRequest::shell("true")
}

fn after(dependency: &Job) -> JobRequest {
    JobRequest { after_ok: vec![dependency.id().to_string()], ..job() }
}

fn prospects(client: &Client, plan: BatchPlan) -> Result<Vec<Prospect>> {
    Ok(Submitter::check(client, plan)?
        .dry_run(usize::MAX)?
        .jobs
        .into_iter()
        .map(|job| job.prospect)
        .collect())
}

fn starts_on(card: u32) -> Prospect {
    Prospect::Starts(("memory".into(), vec![card]))
}

#[test]
fn a_job_waits_for_a_card_and_a_cancel_frees_one() -> Result<()> {
    let pool = TestPool::with_cards(1)?;
    let mut jobs = [pool.client.submit(&job())?, pool.client.submit(&job())?];
    assert_eq!(jobs.each_ref().map(Job::is_queued), [false, true]);

    pool.client.cancel(&mut jobs[..1])?;
    pool.end(&jobs[1], Status::Completed)?;
    pool.client.wait(&mut jobs, None, |_| {})?;
    assert_eq!(jobs.each_ref().map(Job::status), [Status::Cancelled, Status::Completed]);
    assert_eq!(jobs[1].state.run().map(|run| run.host()), Some("memory"));
    Ok(())
}

#[test]
fn what_the_back_end_lacks_is_refused_by_name() -> Result<()> {
    let failure = TestPool::with_cards(1)?.client.submit(&JobRequest { now: true, ..job() }).err();
    assert_eq!(failure.map(|it| it.message).as_deref(), Some("this pool's back end does not support --now"));
    Ok(())
}

#[test]
fn a_dry_run_and_a_submit_agree_that_a_job_is_skipped() -> Result<()> {
    let pool = TestPool::with_cards(1)?;
    let failed = pool.client.submit(&job())?;
    pool.end(&failed, Status::Failed)?;

    assert!(matches!(pool.client.dry_run(&after(&failed))?.1, DryRun::Skipped(_)));
    assert_eq!(pool.client.submit(&after(&failed))?.status(), Status::Skipped);
    Ok(())
}

#[test]
fn a_sweeps_dry_run_starts_the_jobs_whose_conditions_are_met() -> Result<()> {
    let pool = TestPool::with_cards(2)?;
    let first = pool.client.submit(&job())?;
    let mut sweep = JobRequest { at: Some("now".into()), ..after(&first) };
    sweep.sweep.sweep = vec!["seed=1..3".into()];
    let forecast = || prospects(&pool.client, BatchPlan::of_sweep(&pool.client, &sweep)?);
    assert_eq!(forecast()?, [Prospect::Queues, Prospect::Queues, Prospect::Queues]);

    pool.end(&first, Status::Completed)?;
    assert_eq!(forecast()?, [starts_on(0), starts_on(1), Prospect::Queues]);
    Ok(())
}

#[test]
fn a_dry_run_counts_the_jobs_that_its_batch_runs_already() -> Result<()> {
    let (pool, mut request) = (TestPool::with_cards(2)?, job());
    (request.batch.batch, request.batch.max_running) = (Some("train".into()), Some(1));
    pool.client.submit(&request)?;

    let (_, dry_run) = pool.client.dry_run(&request)?;
    assert!(
        matches!(dry_run, DryRun::Script { forecast, .. } if forecast == "its batch runs at most 1 at once")
    );
    assert!(pool.client.submit(&request)?.is_queued());
    Ok(())
}

#[test]
fn a_job_file_is_submitted_once_and_its_jobs_wait_for_each_other() -> Result<()> {
    let pool = TestPool::with_cards(2)?;
    let text = "batch = 'pair'\n[defaults]\ncommand = 'true'\nno_defaults = true\n[[jobs]]\nname = 'b'\nafter_ok = 'a'\n[[jobs]]\nname = 'a'\n";
    let plan = || BatchPlan::of_job_file(&pool.client, text, None, BatchOptions::default());
    assert_eq!(prospects(&pool.client, plan()?)?, [starts_on(0), Prospect::Queues]);

    let submit = || {
        Submitter::check(&pool.client, plan()?)?.submit(usize::MAX, |_| {}).map(|outcome| outcome.submitted)
    };
    assert_eq!([submit()?, submit()?], [2, 0]);
    Ok(())
}

#[test]
fn a_manual_retry_keeps_a_changed_priority() -> Result<()> {
    let pool = TestPool::with_cards(1)?;
    let mut jobs = [pool.client.submit(&JobRequest { hold: true, ..job() })?];
    pool.client.change(&mut jobs, &Change::Priority(7), |_, outcome| assert!(outcome.is_ok()))?;
    pool.client.cancel(&mut jobs)?;

    let mut priority = None;
    pool.client.retry(&mut jobs, &RetryOptions::default(), |_, next| {
        next.map(|job| priority = Some(job.spec.priority))
    })?;
    assert_eq!(priority, Some(7));
    Ok(())
}

#[test]
fn recovery_queues_the_batch_job_of_a_dead_submit_as_it_was_asked_for_and_cancels_a_lone_job() -> Result<()> {
    let pool = TestPool::with_cards(1)?;
    let client = &pool.client;
    let batch = Batch::ensure(&client.pool, &Batch::new_id(), "train", None)?;
    // Each case: whether the job is in a batch and on hold, and then the hold of its ticket and its state.
    for (is_in_batch, hold, ticket_is_held, status) in [
        (true, false, Some(false), Status::Queued),
        (true, true, Some(true), Status::Queued),
        (false, false, None, Status::Cancelled),
    ] {
        let (mut spec, environment) =
            JobRequest { hold, ..job() }.resolve(&mut Resolver::new(client), &Vec::new())?;
        spec.batch = is_in_batch.then(|| batch.membership(None));
        // No process has this pid with this start time.
        spec.launcher.process.start_time = Some(0);
        let spare = &mut crate::spare_heartbeats::SpareHeartbeats::new(&client.pool);
        let (_, attempt) = publish::with_heartbeat(&client.pool, &spec, &environment, spare)?;

        classify_stale(client, [spec.id()].into(), false);
        let ticket = Tickets::mine(&client.pool)?.read(&spec.id())?;
        assert_eq!((ticket.map(|it| it.held), attempt.state()?.status()), (ticket_is_held, status));
    }
    Ok(())
}

#[test]
fn a_job_that_a_file_replaces_takes_no_room_in_the_forecast() -> Result<()> {
    let pool = TestPool::with_cards(1)?;
    let plan = |more: &str| {
        let text = format!(
            "batch = 'one'\nmax_running = 1\n[[jobs]]\nname = 'a'\ncommand = 'true'\nno_defaults = true\n{more}"
        );
        BatchPlan::of_job_file(&pool.client, &text, None, BatchOptions::default())
    };
    Submitter::check(&pool.client, plan("hold = true")?)?.submit(usize::MAX, |_| {})?;
    assert_eq!(prospects(&pool.client, plan("")?)?, [starts_on(0)]);

    for key in ["venv", "venv_activate", "table", "sbatch_template"] {
        let failure =
            Submitter::check(&pool.client, plan(&format!("{key} = ''"))?).err().map(|it| it.message);
        assert_eq!(
            failure,
            Some(format!("standard input, line 7: {key}: invalid value '': a value is required"))
        );
    }
    Ok(())
}
