//! Bringing an attempt's results back, and only then its end.
//!
//! Nothing that the host sends is trusted. It lands in a hidden folder inside the job's, as plain files, and
//! from there only the logs, the known records and the job's own files are moved into place.

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::Path;

use gpudibs_jobs::artifacts::Taken;
use gpudibs_jobs::{Attempt, Claimant, End, Requeue, Spec, Status, files, privacy, rests, results, settle};
use gpudibs_pool::folders::stays_inside;
use gpudibs_pool::{Dir, OrLog, OsText, WithPath, record, text};
use gpudibs_protocol::synced::{Forget, ListResults, Results};

use super::host::SyncedHost;
use super::watch::{RemoteRun, RunEnd};
use crate::backends::hosts::ssh::HostError;

const INCOMING: &str = ".incoming";

impl SyncedHost {
    /// Fetches an attempt's results, and then records its end. Returns the end that the pool has.
    /// Safe to repeat, and to run beside another process that does the same.
    pub(super) fn collect(&mut self, remote_run: &RemoteRun, run_end: &RunEnd) -> Result<End, HostError> {
        let (attempt, host) = (&remote_run.attempt, &self.host.name);
        let turn = Dir::open(attempt.dir.path())?.to_file()?;
        // The lock only spares two processes the same transfer.
        let _ = turn.lock();
        attempt.dir.refresh();
        if let Some(end) = attempt.end()?.filter(|_| attempt.outstanding().is_none()) {
            return Ok(settle::declare(&self.pool, attempt, &end)?);
        }
        let is_cancelled = remote_run.watched.is_cancelled || attempt.is_cancel_requested();
        let end = match run_end {
            RunEnd::Ended(end) if end.status.is_final() => {
                let spec = attempt.spec()?;
                let requeue =
                    end.requeue.filter(|&kind| !is_cancelled && (kind == Requeue::Free || spec.may_resume()));
                let end = End {
                    requeue,
                    reason: end.reason.as_deref().map(|reason| text::clipped(&text::printable(reason), 1000)),
                    retry: requeue.is_some()
                        || (end.status.is_failure() && !is_cancelled && spec.may_retry()),
                    withdrawn: false,
                    false_start: false,
                    has_private_reason: false,
                    ..end.clone()
                };
                let end =
                    if is_cancelled { end } else { end.with_free_rerun(attempt, &spec, &remote_run.run) };
                if attempt.outstanding().is_none() {
                    rests::note_end(&self.pool, &spec, &remote_run.run, &end)
                        .or_log("note how a job did on its cards");
                }
                if let Err(error) = self.fetch(attempt, &end) {
                    note_outstanding(attempt, &error.to_string())?;
                    // Trying again would not help, and must not keep the job from ending.
                    if error.is_fault() || matches!(error, HostError::Unfit { .. }) {
                        settle::declare(&self.pool, attempt, &end)?;
                    }
                    return Err(error);
                }
                end
            }
            RunEnd::Ended(_) => return Err(HostError::Nonsense),
            RunEnd::NeverStarted if is_cancelled => End::cancelled(),
            RunEnd::NeverStarted => {
                let why = format!("did not start: the connection to {host} was lost at its launch");
                End {
                    retry: !attempt.spec()?.interactive,
                    false_start: true,
                    ..End::declared(Status::Lost, why)
                }
            }
            RunEnd::Missing => End::declared(Status::Lost, format!("its folder is no longer on {host}")),
        };
        attempt.dir.remove(files::OUTSTANDING)?;
        let end = settle::declare(&self.pool, attempt, &end)?;
        let forget = Forget { attempt: attempt.id.clone(), token: remote_run.watched.token.clone() };
        self.insist(|synced| synced.ask(forget.clone())).or_log("delete a job's folder on its host");
        Ok(end)
    }

    /// Fetches the attempt's files. A cancelled job's end is recorded as soon as its records have come.
    fn fetch(&mut self, attempt: &Attempt, end: &End) -> Result<(), HostError> {
        let (spec, mut results) = (attempt.spec()?, self.list_results(attempt)?);
        results.records.retain(|name| Results::RECORDS.iter().any(|known| name.0 == *known));
        results.own.retain(|name| !files::is_record(name.as_path()));
        self.bring(attempt, "records", &results.job_dir, &results.records, attempt.dir.path())?;
        if end.status == Status::Cancelled
            && !end.retry
            && [&results.own, &results.output, &results.in_place].iter().any(|names| !names.is_empty())
        {
            note_outstanding(attempt, "they are on their way")?;
            settle::declare(&self.pool, attempt, end)?;
        }

        let is_wanted = |folder: &&str| {
            results.own.iter().any(|name| name.as_path().starts_with(folder))
                || (*folder == files::ARTIFACTS && !results.in_place.is_empty())
        };
        [files::ARTIFACTS, files::OVERLAPPED]
            .into_iter()
            .filter(is_wanted)
            .try_for_each(|folder| attempt.dir.ensure_child(folder, 0o700).map(drop))?;
        self.bring(attempt, "own", &results.job_dir, &results.own, attempt.dir.path())?;
        results::close_own_files(attempt, &spec)?;
        self.fetch_output(attempt, &spec, &results)?;
        if let Some(taken) = self.fetch_large_artifacts(attempt, &results)? {
            attempt.dir.replace_synced_with_mode(files::TAKEN, &record::encode(&taken), privacy::OWNER)?;
        }
        if !results.left.names.is_empty() {
            attempt.dir.replace_synced_with_mode(
                files::LEFT_ON_HOST,
                &record::encode(&results.left),
                privacy::OWNER,
            )?;
        }
        Ok(())
    }

    fn list_results(&mut self, attempt: &Attempt) -> Result<Results, HostError> {
        self.ask(ListResults(attempt.id.clone()))
    }

    fn fetch_output(&self, attempt: &Attempt, spec: &Spec, results: &Results) -> Result<(), HostError> {
        let jobs = self.pool.jobs()?;
        // Output that is fetched late must not replace what a later attempt has written.
        let is_superseded = attempt
            .successor(&jobs)?
            .is_some_and(|next| matches!(next.claimant(), Ok(Some(Claimant::Run(_)))));
        if is_superseded && results.output.is_empty() {
            return Ok(());
        }
        let mode = privacy::executable(spec.file_mode);
        let output = match is_superseded {
            true => attempt.dir.ensure_child(files::EARLIER_OUTPUT, mode)?,
            false => jobs.existing_child(spec.job_id.as_str())?.ensure_child(files::OUTPUT, mode)?,
        };
        self.bring(attempt, "output", &results.output_dir, &results.output, output.path())?;
        for name in
            results.deleted.iter().map(OsText::as_path).filter(|name| !is_superseded && stays_inside(name))
        {
            // An earlier try may have removed it.
            let _ = fs::remove_file(output.path().join(name));
        }
        Ok(())
    }

    /// Fetches the artifacts that were left in the host's workdir, and drops any that a later job changed meanwhile.
    /// Returns the record of artifacts, updated to say which have been copied.
    fn fetch_large_artifacts(
        &mut self,
        attempt: &Attempt,
        results: &Results,
    ) -> Result<Option<Taken>, HostError> {
        let (folder, mut taken) = (attempt.dir.join(files::ARTIFACTS), results.taken.clone());
        taken
            .iter_mut()
            .for_each(|taken| taken.files.retain(|artifact| stays_inside(artifact.name.as_path())));
        if !results.in_place.is_empty() {
            self.bring(attempt, "artifacts", &results.workdir, &results.in_place, &folder)?;
            let unchanged: HashSet<_> =
                self.list_results(attempt)?.in_place.into_iter().map(|name| name.0).collect();
            for path in results
                .in_place
                .iter()
                .filter(|name| !unchanged.contains(&name.0))
                .map(|name| folder.join(name.as_path()))
            {
                fs::remove_file(&path).with_path("remove", &path)?;
            }
        }
        let large =
            taken.iter_mut().flat_map(|taken| &mut taken.files).filter(|artifact| !artifact.is_copied);
        large.for_each(|artifact| artifact.is_copied = folder.join(artifact.name.as_path()).is_file());
        Ok(taken)
    }

    /// Fetches `names` from the host's folder `from` into `to`. `part` names the hidden folder in which they land.
    fn bring(
        &self,
        attempt: &Attempt,
        part: &str,
        from: &OsText,
        names: &[OsText],
        to: &Path,
    ) -> Result<(), HostError> {
        let names = Vec::from_iter(names.iter().map(OsText::as_path));
        if let Some(name) = names.iter().find(|name| !stays_inside(name)) {
            return Err(HostError::Fault(format!(
                "it offers {}, which would land outside the job's folder",
                name.display()
            )));
        } else if names.is_empty() {
            return Ok(());
        }
        let incoming = attempt.dir.ensure_child(&format!("{INCOMING}-{part}"), 0o700)?.path().to_owned();
        let fetched = self.rsync().fetch(from.as_path(), &names, &incoming, to, part != "records");
        fetched.map_err(|fault| fault.error("fetch its results"))?;
        let mut folders = std::collections::BTreeSet::new();
        for name in names {
            let (arrived, place) = (incoming.join(name), to.join(name));
            put_in_place(&arrived, &place).with_path("write", &place)?;
            folders.extend(place.ancestors().skip(1).take(name.components().count()).map(Path::to_owned));
        }
        // The files must be on disk here, since the host is about to delete its copies.
        folders.iter().try_for_each(|folder| Dir::open(folder)?.sync())?;
        Ok(fs::remove_dir_all(&incoming).with_path("remove", &incoming)?)
    }
}

fn put_in_place(arrived: &Path, place: &Path) -> std::io::Result<()> {
    if !arrived.symlink_metadata()?.is_file() {
        return Err(std::io::Error::other("it is not a plain file"));
    }
    File::open(arrived)?.sync_data()?;
    place.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::rename(arrived, place)
}

fn note_outstanding(attempt: &Attempt, why: &str) -> gpudibs_pool::Result<()> {
    attempt.set_outstanding(&format!("its results are yet to come: {why}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_plain_relative_name_stays_inside() {
        assert!(["a", "a/b", "..a", "a/.b"].iter().all(|name| stays_inside(Path::new(name))));
        assert!(
            ["", ".", "..", "../a", "a/../../b", "/a", "a/.."]
                .iter()
                .all(|name| !stays_inside(Path::new(name)))
        );
    }
}
