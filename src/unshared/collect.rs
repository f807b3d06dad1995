//! Bringing an attempt's results back, and only then its end.
//!
//! Nothing that the host sends is trusted. It lands in a hidden folder inside the job's, as plain files, and
//! from there only the logs, the known records and `artifacts/` are moved into place.

use std::fs::{self, File};
use std::path::{Component, Path};

use gpudibs_jobs::{Attempt, End, Status, files};
use gpudibs_pool::{Dir, OsText, WithPath, text};
use gpudibs_remote::settle;
use gpudibs_remote::unshared::{Errand, Results, Tidings};

use super::Proxy;
use super::watch::{Fate, Flight};
use crate::ssh::Trouble;

const INCOMING: &str = ".incoming";

impl Proxy<'_> {
    /// Safe to repeat, and to do beside another process. Returns the end that stands.
    pub(super) fn collect(&mut self, flight: &Flight, fate: &Fate) -> Result<End, Trouble> {
        let (attempt, host) = (&flight.attempt, &self.host.name);
        let turn = Dir::open(attempt.dir.path())?.to_file()?;
        let _ = turn.lock();
        attempt.dir.refresh();
        if let Some(end) = attempt.end()?.filter(|_| attempt.outstanding().is_none()) {
            return Ok(settle::declare(self.pool, attempt, &end)?);
        }
        let is_cancelled = flight.watched.is_cancelled || attempt.is_cancel_requested();
        let end = match fate {
            Fate::Ended(end) if end.status.is_final() => {
                let end = End {
                    reason: end.reason.as_deref().map(|reason| text::clipped(&text::printable(reason), 1000)),
                    retry: end.status.is_failure() && !is_cancelled && attempt.spec()?.may_retry(),
                    withdrawn: false,
                    false_start: false,
                    ..end.clone()
                };
                if let Err(trouble) = self.fetch(attempt, &end) {
                    note_outstanding(attempt, &trouble.to_string())?;
                    // Trying again would not help, and must not keep the job from ending.
                    if matches!(trouble, Trouble::Fault(_) | Trouble::Unfit { .. }) {
                        settle::declare(self.pool, attempt, &end)?;
                    }
                    return Err(trouble);
                }
                end
            }
            Fate::Ended(_) => return Err(Trouble::OffTopic),
            Fate::NeverStarted if is_cancelled => End::cancelled(),
            Fate::NeverStarted => {
                let why = format!("did not start: the connection to {host} was lost at its launch");
                End {
                    retry: !attempt.spec()?.interactive,
                    false_start: true,
                    ..End::declared(Status::Lost, why)
                }
            }
            Fate::Missing => End::declared(Status::Lost, format!("its folder is no longer on {host}")),
        };
        attempt.dir.remove(files::OUTSTANDING)?;
        let end = settle::declare(self.pool, attempt, &end)?;
        let _ = self
            .insist(|proxy| proxy.errand(Errand::Forget(attempt.id.clone(), flight.watched.token.clone())));
        Ok(end)
    }

    /// The end does not wait for the artifacts of a cancelled job.
    fn fetch(&mut self, attempt: &Attempt, end: &End) -> Result<(), Trouble> {
        let Tidings::Results(mut results) = self.errand(Errand::ListResults(attempt.id.clone()))? else {
            return Err(Trouble::OffTopic);
        };
        let folder = attempt.dir.path();
        results.records.retain(|name| Results::record_names().iter().any(|known| name.0 == *known));
        self.bring(attempt, &results.job_dir, &results.records, folder)?;
        if end.status == Status::Cancelled && !results.artifacts.is_empty() {
            note_outstanding(attempt, "they are on their way")?;
            settle::declare(self.pool, attempt, end)?;
        }
        self.bring(attempt, &results.workdir, &results.artifacts, &folder.join(files::ARTIFACTS))
    }

    fn bring(&self, attempt: &Attempt, from: &OsText, names: &[OsText], to: &Path) -> Result<(), Trouble> {
        let names = Vec::from_iter(names.iter().map(OsText::as_path));
        if let Some(name) = names.iter().find(|name| !stays_inside(name)) {
            return Err(Trouble::Fault(format!(
                "it offers {}, which would land outside the job's folder",
                name.display()
            )));
        } else if names.is_empty() {
            return Ok(());
        }
        let is_artifact = to != attempt.dir.path();
        let incoming =
            attempt.dir.join(&format!("{INCOMING}-{}", if is_artifact { "artifacts" } else { "records" }));
        for folder in [&incoming, to] {
            fs::create_dir_all(folder).with_path("create", folder)?;
        }
        let fetched = self.rsync().fetch(from.as_path(), &names, &incoming, to, is_artifact);
        fetched.map_err(|fault| fault.trouble("fetch its results"))?;
        let mut folders = std::collections::BTreeSet::new();
        for name in names {
            let (arrived, place) = (incoming.join(name), to.join(name));
            put_in_place(&arrived, &place).with_path("write", &place)?;
            folders.extend(place.ancestors().skip(1).take(name.components().count()).map(Path::to_owned));
        }
        // The host is about to forget them.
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

fn stays_inside(name: &Path) -> bool {
    name.file_name().is_some() && name.components().all(|part| matches!(part, Component::Normal(_)))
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
