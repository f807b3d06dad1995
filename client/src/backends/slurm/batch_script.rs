//! What `sbatch` is given. Of the job it holds only the id: the command and the environment stay in its folder.

use gpudibs_jobs::{AttemptId, JobId, SlurmAsk, Spec};
use gpudibs_policy::Needs;
use gpudibs_pool::text::quote;
use gpudibs_pool::{Pool, Timestamp, account};
use gpudibs_process::roles;
use gpudibs_slurm::{OUTPUT_FOLDER, comment};

use crate::context::Context;
use crate::failure::Result;

/// A template's placeholder.
pub const RUN: &str = "{run}";

/// One job, or an array of jobs that ask for the same.
pub struct Unit<'a> {
    /// The spec of the first job.
    pub spec: &'a Spec,
    pub attempts: Vec<AttemptId>,
    pub is_held: bool,
    /// Such as `afterok:12`.
    pub dependencies: Vec<String>,
}

/// What `srun` needs too. The user's own options come last, and win.
pub fn resources(pool: &Pool, spec: &Spec) -> Vec<String> {
    let minutes = gpudibs_slurm::minutes_to_ask_for(pool, spec);
    let begin = spec.not_before.map(|time| time.since(Timestamp::now())).filter(|wait| !wait.is_zero());
    let own = spelt([
        ("job-name", Some(JobId::safe_name(spec.batch.as_ref().map_or(&spec.job_name, |batch| &batch.name)))),
        ("comment", Some(comment(&spec.id()))),
        ("time", minutes.map(|minutes| minutes.to_string())),
        ("begin", begin.map(|wait| format!("now+{}", wait.as_secs() + 1))),
        ("chdir", Some("/".into())),
        ("export", Some("ALL".into())),
    ]);
    own.chain(asked(spec.slurm.clone().unwrap_or_default(), &spec.needs))
        .chain(tasks_of_script(spec))
        .collect()
}

/// A job has one task on each node, unless its `--script` asks for more. They then divide the node's processors.
fn tasks_of_script(spec: &Spec) -> Vec<String> {
    let Some(script) = &spec.script else { return Vec::new() };
    Vec::from_iter(spelt([
        ("ntasks-per-node", script.tasks_per_node.map(|tasks| tasks.to_string())),
        ("cpus-per-task", spec.cpus_per_task().map(|cpus| cpus.to_string())),
        ("gpu-bind", script.gpus_per_task.map(|gpus| format!("per_task:{gpus}"))),
    ]))
}

pub fn asked(ask: SlurmAsk, needs: &Needs) -> Vec<String> {
    let model = needs.gpu_model.as_ref().map(|model| format!("{model}:")).unwrap_or_default();
    let list = |hosts: &[String]| (!hosts.is_empty()).then(|| hosts.join(","));
    let options = spelt([
        ("partition", ask.partition),
        ("qos", ask.qos),
        ("account", ask.account),
        ("nodes", Some(ask.nodes.unwrap_or(1).to_string())),
        ("ntasks-per-node", Some("1".into())),
        ("gres", (needs.gpus > 0).then(|| format!("gpu:{model}{}", needs.gpus))),
        ("cpus-per-task", ask.cpus.map(|cpus| cpus.to_string())),
        ("mem", ask.mem),
        ("nodelist", list(&needs.hosts)),
        ("exclude", list(&needs.exclude_hosts)),
    ]);
    options.chain(ask.options).collect()
}

fn spelt<const N: usize>(options: [(&str, Option<String>); N]) -> impl Iterator<Item = String> {
    options.into_iter().filter_map(|(name, value)| Some(format!("--{name}={}", value?)))
}

impl Unit<'_> {
    pub fn is_array(&self) -> bool {
        self.attempts.len() > 1
    }

    pub fn options(&self, pool: &Pool) -> Vec<String> {
        let folder = pool.path().join("users").join(account::my_name()).join(OUTPUT_FOLDER);
        let file = if self.is_array() { "%A_%a" } else { "%j" };
        let throttle =
            self.spec.batch.as_ref().and_then(|batch| batch.max_running).map(|most| format!("%{most}"));
        let mut options = vec![
            format!("--output={}/{file}.out", folder.to_string_lossy().replace('%', "%%")),
            "--open-mode=append".into(),
            if self.spec.may_run_again() { "--requeue" } else { "--no-requeue" }.into(),
        ];
        options.extend(
            self.is_array()
                .then(|| format!("--array=0-{}{}", self.attempts.len() - 1, throttle.unwrap_or_default())),
        );
        options.extend(self.is_held.then(|| "--hold".into()));
        if !self.dependencies.is_empty() {
            options.extend([
                format!("--dependency={}", self.dependencies.join(",")),
                "--kill-on-invalid-dep=yes".into(),
            ]);
        }
        [options, resources(pool, self.spec)].concat()
    }

    /// The options are given on the command line too, where they win over a template's and the environment's.
    pub fn script(&self, context: &Context) -> Result<Vec<u8>> {
        let template =
            self.spec.slurm.as_ref().and_then(|ask| ask.template.as_deref()).unwrap_or(RUN).trim_start();
        let (first_line, rest) = template
            .split_once('\n')
            .filter(|_| template.starts_with("#!"))
            .unwrap_or(("#!/bin/bash", template));
        let (before, after) = rest.split_once(RUN).unwrap_or((rest, ""));
        let directive = |option: &String| format!("#SBATCH {}\n", String::from_utf8_lossy(&quoted(option)));
        let directives: String = self.options(&context.pool).iter().map(directive).collect();
        // The helper picks an array's task, so this means the same to any shell, and after any prefix.
        let attempts: String = self.attempts.iter().map(|id| format!(" \\\n    {id}")).collect();
        let exec = if before.rsplit('\n').next().is_some_and(|line| line.trim().is_empty())
            && after.trim().is_empty()
        {
            "exec "
        } else {
            ""
        };
        let [helper, pool] = [context.helper()?, context.pool.path()].map(quote);
        let start = format!("{first_line}\n{directives}{before}{exec}");
        Ok([
            start.as_bytes(),
            &helper,
            format!(" {} ", roles::SLURM_JOB).as_bytes(),
            &pool,
            attempts.as_bytes(),
            after.trim_end().as_bytes(),
            b"\n",
        ]
        .concat())
    }
}

fn quoted(option: &str) -> Vec<u8> {
    if option.contains([' ', '"', '\'', '#', '\\']) { quote(option) } else { option.into() }
}
