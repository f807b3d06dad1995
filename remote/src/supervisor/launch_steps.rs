//! What the steps of one launch share, and the last step before the job runs: writing `launch.sh`.

use std::ffi::OsStr;

use gpudibs_jobs::environment::Environment;
use gpudibs_jobs::placeholders::{self, Medium};
use gpudibs_jobs::{
    Attempt, GivenGpu, Node, NodeFolder, Run, RunTerms, Spec, Status, Unshared, files, privacy,
};
use gpudibs_locks::{Holder, Promise};
use gpudibs_pool::{Draft, OsText, Pool, variables};
use gpudibs_process::programs;
use gpudibs_protocol::StartOutcome;

use super::leader::Release;
use crate::script::{Devices, Ports, Script};
use crate::slurm_script::ScriptCopy;

/// Why the job was not started here.
pub struct NotStarted(pub StartOutcome);

impl NotStarted {
    pub fn failed(why: impl std::fmt::Display) -> NotStarted {
        NotStarted(StartOutcome::Failed(why.to_string()))
    }
}

impl<E: std::error::Error> From<E> for NotStarted {
    fn from(error: E) -> NotStarted {
        NotStarted::failed(error)
    }
}

/// One supervisor's try for one attempt.
pub struct Launch<'a> {
    pub pool: &'a Pool,
    pub attempt: &'a Attempt,
    pub spec: &'a Spec,
    pub host: &'a str,
    pub token: &'a str,
    pub holder: Holder,
}

/// What the job needs in its folder, written but not yet in place, and the orders for its leader.
pub struct Prepared {
    files: Vec<Draft>,
    release: Release,
}

impl Prepared {
    pub fn publish(self) -> gpudibs_pool::Result<Release> {
        self.files.into_iter().try_for_each(Draft::publish).map(|()| self.release)
    }
}

impl Launch<'_> {
    /// `promise` is what the job has been promised beside its cards.
    pub fn run(&self, gpus: Vec<GivenGpu>, promise: Option<&Promise>, ports: Ports) -> Run {
        let mut run =
            Run::new(Node { host: self.host.into(), gpus }, self.holder.clone(), programs::helper_name());
        run.terms = Some(
            RunTerms {
                revision: self.spec.revision,
                preemptible: self.spec.needs.preemptible,
                cpus: promise.map(|promise| promise.cpus.clone()).unwrap_or_default(),
                memory_mb: promise.map(|promise| promise.memory_mb).filter(|&mb| mb > 0),
                port: Some(ports.spare),
            }
            .into(),
        );
        run.unshared = self.pool.remote_root().map(|root| {
            Unshared { remote_root: OsText::new(root), workdir: self.spec.run_dir().clone() }.into()
        });
        run
    }

    /// For a job on one host it is called before the claim, so that on a full disk the job goes on waiting.
    pub fn prepare(
        &self,
        run: &Run,
        folder: &NodeFolder,
        devices: &Devices,
        ports: Ports,
        environment: &Environment,
    ) -> Result<Prepared, Box<dyn std::error::Error>> {
        let helper = programs::helper()?;
        // The pool's conda may lie on the shared disk. A host without that disk uses it only if it exists there.
        let conda =
            self.pool.settings.jobs.conda.as_deref().filter(|path| run.unshared.is_none() || path.exists());
        self.make_output_folder()?;
        devices.ranks.iter().try_for_each(|ranks| ranks.write_hostfile(self.attempt))?;
        let point = placeholders::of_job(self.spec, self.attempt.parent())
            .into_iter()
            .chain([placeholders::port(ports.spare)])
            .collect();
        let setup = self
            .spec
            .setup
            .as_ref()
            .map(|text| placeholders::fill(&text.0, &point, Medium::Shell).map(OsText))
            .transpose()?;
        let spec = Spec {
            command: placeholders::fill_command(&self.spec.command, &point)?,
            setup,
            ..self.spec.clone()
        };
        let copy = environment.get(OsStr::new(variables::SCRIPT)).map(|text| ScriptCopy { text });
        if let Some(copy) = copy.as_ref().filter(|_| folder.dir.path() == self.attempt.dir.path()) {
            copy.write(self.attempt, &spec, run.slurm_job_id.is_none().then_some(&helper))?;
        }
        let script = Script {
            slurm_script: spec.script.as_deref().zip(copy),
            spec: &spec,
            run,
            job_dir: self.attempt.dir.path(),
            node_dir: folder.dir.path(),
            helper: &helper,
            conda,
            devices,
            ports,
        };
        let dir = &folder.dir;
        let mut files =
            vec![dir.draft(files::SCRIPT, &script.render(), privacy::executable(spec.file_mode))?];
        let status = if script.has_start_up() { Status::Starting } else { Status::Running };
        if status == Status::Running {
            files.push(dir.draft(
                files::PID,
                format!("{}\n", run.holder.group.pid).as_bytes(),
                privacy::EVERYONE,
            )?);
        }
        files.push(dir.draft(files::STATUS, format!("{status}\n").as_bytes(), privacy::EVERYONE)?);
        let mut variables = Vec::new();
        for (name, value) in
            environment.iter().filter(|(name, _)| *name != variables::ON_END && *name != variables::SCRIPT)
        {
            variables.push((OsText::new(name), OsText(placeholders::fill(value, &point, Medium::Text)?)));
        }
        variables.extend(script.variables().map(|(name, value)| (OsText::new(name), OsText(value))));
        let release = Release {
            folder: OsText::new(dir.path()),
            direct: script.direct(environment),
            variables,
            umask: spec.umask,
            limits: spec.limits.clone(),
            is_in_slurm: spec.slurm.is_some(),
            cpus: run.terms.iter().flat_map(|terms| terms.cpus.clone()).collect(),
        };
        Ok(Prepared { files, release })
    }

    fn make_output_folder(&self) -> gpudibs_pool::Result<()> {
        let mode = privacy::executable(self.spec.file_mode);
        match self.spec.attempt {
            // A host without the shared disk has made it with the attempt's folder.
            _ if self.spec.output.is_some() => Ok(()),
            1 => self.attempt.dir.make_folder(files::OUTPUT, mode),
            _ => {
                let first = Attempt::open_mine(self.pool, &self.spec.job_id.attempt(1))?;
                if first.dir.has(files::OUTPUT)? {
                    Ok(())
                } else {
                    first.dir.make_folder(files::OUTPUT, mode)
                }
            }
        }
    }
}
