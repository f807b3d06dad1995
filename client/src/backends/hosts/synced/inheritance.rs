//! Sending a host what earlier jobs and attempts have left for the attempt that is to start there.

use std::path::Path;

use gpudibs_jobs::inheritance::{self, Destination};
use gpudibs_jobs::{Inheritance, LeftFiles, Spec};
use gpudibs_pool::{OsText, folders};
use gpudibs_protocol::synced::MakeInbox;

use super::host::SyncedHost;
use super::push::Pushed;
use crate::backends::hosts::ssh::HostError;

impl SyncedHost {
    /// Sends the inherited files, and returns the inheritance with the host's paths. `None` if it is empty.
    pub(super) fn send_inheritance(
        &mut self,
        spec: &Spec,
        pushed: &Pushed,
    ) -> Result<Option<Box<Inheritance>>, HostError> {
        if spec.attempt == 1 && !spec.has_dependencies() {
            return Ok(None);
        }
        let jobs = self.pool.jobs()?;
        // Code that cannot be listed now has been sent before, with whatever the checkout had then.
        let checkout_files = || {
            let items = self.code_in(&pushed.root, spec).unwrap_or_default().into_iter();
            items.filter(|item| item.about.is_file()).map(|item| item.path).collect()
        };
        let mut left = inheritance::gather(&jobs, spec, Destination::Host(&self.host.name), checkout_files)?;
        let output = spec.output_dir(jobs.path());
        let names = Vec::from_iter(
            folders::files_and_inner_links(&output)?.into_iter().map(|file| OsText::new(file.name)),
        );
        left.output = (!names.is_empty()).then(|| LeftFiles {
            folder: OsText::new(output),
            inside: OsText::new(""),
            names,
            are_declared: false,
        });

        if left.output.is_some() || !left.files.is_empty() {
            let inbox = self.insist(|synced| synced.ask(MakeInbox(spec.id())))?;
            for (number, files) in left.output.iter_mut().chain(&mut left.files).enumerate() {
                let (names, there) = (
                    Vec::from_iter(files.names.iter().map(OsText::as_path)),
                    inbox.as_path().join(number.to_string()),
                );
                let send = |synced: &mut Self, from: &Path| {
                    synced
                        .rsync()
                        .send_files(from, &names, &there)
                        .map_err(|fault| fault.error("send what was left for it"))
                };
                self.insist(|synced| send(synced, files.folder.as_path()))?;
                files.folder = OsText::new(there);
            }
        }
        Ok((left != Inheritance::default()).then(|| left.into()))
    }
}
