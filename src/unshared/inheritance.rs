//! Sending a host what earlier jobs and attempts have left for the attempt that is to start there.

use std::path::Path;

use gpudibs_jobs::{Inheritance, LeftFiles, Spec};
use gpudibs_pool::{OsText, folders};
use gpudibs_remote::inheritance::{self, Destination};
use gpudibs_remote::unshared::{Errand, Tidings};

use super::Proxy;
use super::push::Pushed;
use crate::ssh::Trouble;

impl Proxy<'_> {
    /// Returns it by the host's paths, unless there is nothing.
    pub(super) fn send_inheritance(
        &mut self,
        spec: &Spec,
        pushed: &Pushed,
    ) -> Result<Option<Box<Inheritance>>, Trouble> {
        if spec.attempt == 1 && spec.after.is_empty() {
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
            let Tidings::Inbox(inbox) = self.insist(|proxy| proxy.errand(Errand::MakeInbox(spec.id())))?
            else {
                return Err(Trouble::OffTopic);
            };
            for (number, files) in left.output.iter_mut().chain(&mut left.files).enumerate() {
                let (names, there) = (
                    Vec::from_iter(files.names.iter().map(OsText::as_path)),
                    inbox.as_path().join(number.to_string()),
                );
                let send = |proxy: &mut Self, from: &Path| {
                    proxy
                        .rsync()
                        .send_files(from, &names, &there)
                        .map_err(|fault| fault.trouble("send what was left for it"))
                };
                self.insist(|proxy| send(proxy, files.folder.as_path()))?;
                files.folder = OsText::new(there);
            }
        }
        Ok((left != Inheritance::default()).then(|| left.into()))
    }
}
