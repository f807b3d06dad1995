//! `gpudibs batch`

use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use gpudibs_jobs::Batch;
use gpudibs_policy::count;
use gpudibs_pool::{WithPath, text};

use crate::bulk::{BatchPlan, Submitter, job_file};
use crate::context::Context;
use crate::failure::{Failure, Kind, Result};
use crate::faults::Faults;
use crate::request::BatchOptions;
use crate::{interrupt, output};

const LOOK: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    /// A TOML file of jobs, a file with a command on each line, or - for standard input
    file: PathBuf,
    /// Only validate the file; no host is asked
    #[arg(long, conflicts_with_all = ["dry_run", "watch"])]
    check: bool,
    /// Show what would go where, and submit nothing
    #[arg(long, conflicts_with = "watch")]
    dry_run: bool,
    /// Submit at most N jobs now, and leave the rest for the next run
    #[arg(long, value_name = "N")]
    max_launch: Option<usize>,
    /// Stay, and submit what is added to the file, until Ctrl-C
    #[arg(long)]
    watch: bool,
    #[command(flatten)]
    batch: BatchOptions,
}

pub fn run(context: &Context, args: &Args) -> Result<u8> {
    let most = args.max_launch.unwrap_or(usize::MAX);
    crate::runners::warn_of_logout(context);
    match (args.watch, args.file == Path::new("-")) {
        (true, true) => Err(Failure::usage("--watch needs a file, not standard input")),
        (true, false) if context.json => {
            Err(Failure::usage("--watch never ends, so it cannot print one JSON object"))
        }
        (true, false) => watch(context, args, most),
        (false, true) => {
            let mut bytes = Vec::new();
            std::io::stdin()
                .take(text::JOBS_CAP + 1)
                .read_to_end(&mut bytes)
                .with_path("read", "standard input")?;
            submit(
                context,
                args,
                &text::decode_exactly(&bytes, Path::new("standard input")).map_err(Failure::as_usage)?,
                most,
            )
            .map(|_| 0)
        }
        (false, false) => {
            submit(context, args, &text::read_exactly(&args.file).map_err(Failure::as_usage)?, most)
                .map(|_| 0)
        }
    }
}

/// Returns how many jobs were submitted.
fn submit(context: &Context, args: &Args, source: &str, most: usize) -> Result<usize> {
    let path = Some(&args.file).filter(|file| *file != Path::new("-"));
    let mut faults = Faults::default();
    let file = job_file::read(
        source,
        &path.map_or("standard input".into(), |path| path.display().to_string()),
        &mut faults,
    )?;
    let options = args.batch.clone().or(file.batch);
    let source = path.map(|path| {
        Batch::id_for(path.canonicalize().unwrap_or_else(|_| path.clone()).as_os_str().as_encoded_bytes())
    });
    let (id, name) = match (&options.batch, path.zip(source.clone())) {
        (Some(name), _) => (Batch::id_for_name(name), name.clone()),
        (None, Some((path, id))) => (id, path.file_stem().unwrap_or_default().to_string_lossy().into()),
        // Nothing tells one piped text from another.
        (None, None) => (Batch::new_id(), "stdin".into()),
    };
    let submitter = Submitter::check(context, &file.drafts, BatchPlan { id, name, options, source }, faults)?;
    if args.check {
        let (jobs, new) = (file.drafts.len(), submitter.pending().len());
        if context.json {
            output::json(&serde_json::json!({"ok": true, "job_count": jobs, "new_count": new}))?;
        } else {
            output::line(format!("the file is sound: {}, {new} to be submitted", count(jobs, "job")))?;
        }
        return Ok(0);
    }
    if args.dry_run { submitter.dry_run(most).map(|()| 0) } else { submitter.submit(most) }
}

/// A text counts only once two looks in a row agree, so an editor may take its time to save.
fn watch(context: &Context, args: &Args, mut left: usize) -> Result<u8> {
    /// In looks. Hosts may come back, so what failed for their sake is tried again.
    const RETRY: u32 = 60;
    let read = || text::read_exactly(&args.file);
    let (mut seen, mut handled, mut rest) = (Some(read().map_err(Failure::as_usage)?), None, 0);
    interrupt::catch();
    output::say(format!("watching {}; Ctrl-C stops that, and leaves the jobs", args.file.display()));
    while !interrupt::is_pressed() && left > 0 {
        std::thread::sleep(LOOK);
        let (now, before) = (read().ok(), seen.take());
        rest = u32::saturating_sub(rest, 1);
        if let Some(source) = now.as_ref().filter(|_| now == before && (now != handled || rest == 1)) {
            (handled, rest) = (now.clone(), 0);
            match Context::open(context.pool.path(), false)
                .and_then(|context| submit(&context, args, source, left))
            {
                Ok(done) => left = left.saturating_sub(done),
                Err(failure) => {
                    output::report(&failure);
                    rest = if failure.kind == Kind::Usage { 0 } else { RETRY };
                }
            }
        }
        seen = now;
    }
    Ok(0)
}
