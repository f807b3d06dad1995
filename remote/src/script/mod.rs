//! `launch.sh`: the script that shows exactly what ran, and records its result even if the
//! supervisor is gone. For a plain job it is only the record, and the job's leader takes [the same steps](direct).

mod batch_script;
mod direct;

use std::ffi::{OsStr, OsString};
use std::path::Path;

use gpudibs_jobs::{Activation, Command, Run, SlurmScript, Spec, inheritance, shell_text};
use gpudibs_pool::text::quote;
use gpudibs_pool::{OsText, variables};
use gpudibs_process::roles::{AWAIT_PREPARED, CONDA_ACTIVATION, IMPORT_PATHS, NODE, PREPARE, TERMINAL};

pub use self::direct::Direct;
use crate::masks::Masks;
use crate::prepare;
use crate::ranks::Ranks;
use crate::slurm_script::ScriptCopy;

/// The exit code of a job whose command never started.
pub const DID_NOT_START: i32 = 125;

const PREAMBLE: &str = r#"unset GPUDIBS_SUPERVISED
gpudibs_record() (
    [ -n "$gpudibs_supervised" ] || exit 0
    umask 022
    echo "$2" >|"$gpudibs_dir/.$1" && [ "$1" != "$gpudibs_draft" ] && PATH=/usr/bin:/bin:$PATH exec mv -f "$gpudibs_dir/.$1" "$gpudibs_dir/$1"
)
gpudibs_fail() {
    printf 'gpudibs: %s\n' "${1:-the helper that prepares it was killed}" >&2
    gpudibs_record exit_code "${2-125}"
    exit "${2-125}"
}
"#;

/// A login over ssh does not define `module`.
const FIND_MODULE: &str = r#"for gpudibs_file in "$MODULESHOME/init/bash" /etc/profile.d/*{lmod,modules}.sh; do
    type module &>/dev/null || ! [ -f "$gpudibs_file" ] || . "$gpudibs_file"
done
"#;

/// Fails the job when a command of its setup fails. Unlike `set -e`, it does not reach into sourced scripts or
/// functions.
const WATCH_SETUP: &str = r#"trap 'gpudibs_code=$?; [ ${#BASH_SOURCE[@]} -gt 1 ] || gpudibs_fail "the setup text failed with exit code $gpudibs_code"' ERR
"#;

/// The script outlives a signal to the group, to record how the command took it. Its own notes,
/// such as "Terminated", stay out of the job's log.
const BEFORE_COMMAND: &str = "trap : HUP INT TERM USR1 USR2\nexec 3>&2 2>/dev/null\n";

/// Starting `mv` would cost a good part of a hand-off, so a live supervisor is left to do the renaming.
const AFTER_COMMAND: &str = r#"gpudibs_code=$?
trap '' TERM
umask 022
read -r _ _ _ gpudibs_parent _ </proc/$$/stat
if [ -n "$gpudibs_supervised" ] && [ "$gpudibs_parent" = "$gpudibs_supervised" ]; then
    echo $gpudibs_code >|"$gpudibs_dir/.exit_code"
else
    gpudibs_record exit_code $gpudibs_code
fi
exit $gpudibs_code
"#;

/// Follows shell text that has a pipe. A stage that died of SIGPIPE, as `yes` does before `head`, has not failed.
/// Where the last stage failed and the text still succeeded, that pipeline was a condition.
const CHECK_PIPELINE: &str = r#"

{ set -- $? "${PIPESTATUS[@]}"; set +x; } 2>/dev/null
[ $1 != 0 ] || [ "${!#}" != 0 ] || for code; do
    [ $code = 0 ] || [ $code = 141 ] || { echo "gpudibs: a stage of its last pipeline failed; 'set +o pipefail' allows that" >&2; exit $code; }
done
exit $1"#;

/// Sets the two variables for the port of `torch.distributed`. A value that the user has set is kept.
const MASTER_PORTS: &str = "export MASTER_PORT=${MASTER_PORT-${PET_MASTER_PORT-$gpudibs_port}}\nexport PET_MASTER_PORT=${PET_MASTER_PORT-$MASTER_PORT}\n";

/// The setup has run once, and `srun` carries the environment to the other nodes.
const ON_EACH_NODE: &str = r#" srun --export=ALL --kill-on-bad-exit=1 --chdir="$PWD" ${SLURM_CPUS_PER_TASK:+-c $SLURM_CPUS_PER_TASK} "$BASH" -c '
    export NODE_RANK=$SLURM_NODEID PET_NODE_RANK=$SLURM_NODEID GPUDIBS_HOST=$SLURMD_NODENAME
    [ "$SLURM_NTASKS" != "$SLURM_NNODES" ] || unset SLURM_NTASKS SLURM_NTASKS_PER_NODE; exec "$@"' gpudibs"#;

/// Slurm is asked for one task, which starts a process for each GPU. With these set, Lightning would expect Slurm to.
const HIDE_TASKS: &str = "[ \"$SLURM_NTASKS\" != 1 ] || unset SLURM_NTASKS SLURM_NTASKS_PER_NODE\n";

pub(crate) struct Script<'a> {
    pub spec: &'a Spec,
    pub run: &'a Run,
    pub job_dir: &'a Path,
    /// Where this node's records go.
    pub node_dir: &'a Path,
    pub helper: &'a Path,
    pub conda: Option<&'a Path>,
    pub devices: &'a Devices,
    pub ports: Ports,
    /// For a job with `--script`.
    pub slurm_script: Option<(&'a SlurmScript, ScriptCopy<'a>)>,
}

/// TCP ports that no other job on the host has.
#[derive(Clone, Copy)]
pub(crate) struct Ports {
    /// For `torch.distributed`.
    pub master: u16,
    pub spare: u16,
}

/// What a job is told of where it runs.
pub(crate) struct Devices {
    pub masks: Masks,
    /// On Slurm: further variables.
    pub variables: Vec<(String, String)>,
    /// For a job with `--nodes`.
    pub ranks: Option<Ranks>,
}

impl Script<'_> {
    /// What the job is told, whatever its environment or activation said.
    pub fn variables(&self) -> impl Iterator<Item = (String, OsString)> {
        [
            ("CUDA_DEVICE_ORDER", "PCI_BUS_ID".into()),
            (variables::JOB_ID, self.spec.job_id.as_str().into()),
            (variables::JOB_DIR, self.job_dir.into()),
            (variables::OUTPUT, self.spec.output_dir(self.job_dir.parent().unwrap_or(self.job_dir)).into()),
            (variables::HOST, self.run.host().into()),
            (variables::GPU_COUNT, self.run.gpus().len().to_string().into()),
            (variables::ATTEMPT, self.spec.attempt.to_string().into()),
            (variables::PORT, self.ports.spare.to_string().into()),
        ]
        .into_iter()
        .chain(self.devices.masks.variables().into_iter().map(|(name, value)| (name, value.into())))
        .chain(self.cpus().map(|cpus| (variables::CPUS, cpus.to_string().into())))
        .chain(self.devices.variables.iter().map(|(name, value)| (name.as_str(), value.into())))
        .map(|(name, value)| (name.to_owned(), value))
        .chain(self.devices.ranks.iter().flat_map(|ranks| ranks.variables(self.job_dir)))
        .chain(self.ranks_to_tell().into_iter().flat_map(Ranks::for_launchers))
        .chain(self.slurm_variables())
    }

    /// A script for Slurm gives its launcher the ranks itself.
    fn ranks_to_tell(&self) -> Option<&Ranks> {
        self.devices.ranks.as_ref().filter(|_| self.slurm_script.is_none())
    }

    /// How many processors the job is pinned to, if it is.
    fn cpus(&self) -> Option<usize> {
        self.run.terms.as_ref().map(|terms| terms.cpus.len()).filter(|&cpus| cpus > 0)
    }

    /// Whether anything runs before the command. If nothing does, the job is never `starting`, and the
    /// supervisor writes `pid` and `running` itself, which is far cheaper than for a shell.
    pub fn has_start_up(&self) -> bool {
        self.spec.setup.is_some() || self.spec.activation.is_some() || inheritance::is_possible(self.spec)
    }

    pub fn render(&self) -> Vec<u8> {
        let mut text = Text(Vec::new());
        text.code(&format!(
            "#!/usr/bin/env bash\n# Job {}, attempt {}, on {}.\n",
            self.spec.job_id,
            self.spec.attempt,
            self.run.host()
        ));
        text.code("# Run by hand, this uses your environment, holds no lock and records nothing.\n");
        text.code(&format!("readonly gpudibs_supervised=${} gpudibs_dir=", variables::SUPERVISED))
            .word(self.node_dir);
        // One node's exit code is not that of a job across hosts, so it stays a draft.
        text.code(if self.spec.needs.spans_hosts() {
            " gpudibs_draft=exit_code\n"
        } else {
            " gpudibs_draft=\n"
        })
        .code(PREAMBLE);
        if self.spec.input.is_some() {
            text.code("# The input is for the command alone.\nexec {gpudibs_input}<&0 </dev/null\n");
        }

        if prepare::is_needed(self.spec) {
            text.code("\n[ -z \"$gpudibs_supervised\" ] || { gpudibs_text=$(").word(self.helper);
            let role = if self.node_dir == self.job_dir { PREPARE } else { AWAIT_PREPARED };
            text.code(&format!(" {role} "))
                .word(self.job_dir)
                .code(" 2>&1 >&3); } 3>&2 || gpudibs_fail \"$gpudibs_text\"\n");
        }
        let workdir = self.spec.run_dir();
        text.code("\ncd ").word(&workdir.0).or_fail(&format!("cannot enter the workdir {workdir}"));
        self.activate(&mut text);
        if self.spec.snapshot.is_some() {
            text.code("gpudibs_text=$(").word(self.helper);
            text.code(&format!(" {IMPORT_PATHS} "))
                .word(self.job_dir)
                .code(" 2>&1) || gpudibs_fail \"$gpudibs_text\"\neval \"$gpudibs_text\"\n");
        }

        text.code("\n");
        for (name, value) in self.variables() {
            text.code(&format!("export {name}=")).word(value).code("\n");
        }
        let has_own_tasks = self.spec.script.as_ref().is_some_and(|script| script.tasks_per_node.is_some());
        if self.run.slurm_job_id.is_some() && self.run.nodes().len() == 1 && !has_own_tasks {
            text.code(HIDE_TASKS);
        }
        text.code(&format!("gpudibs_port={}\n", self.ports.master)).code(MASTER_PORTS);
        if let Some(ranks) = self.ranks_to_tell() {
            text.code("[ -n \"$JAX_COORDINATOR_ADDRESS\" ] || export JAX_COORDINATOR_ADDRESS=")
                .word(ranks.master_host())
                .code(":$MASTER_PORT\n");
        }
        let of_lightning = self.ranks_to_tell().and_then(Ranks::lightning_default);
        for (name, value) in self.devices.ranks.iter().flat_map(Ranks::interface_defaults).chain(of_lightning)
        {
            text.code(&format!("[ -n \"${name}\" ] || export {name}=")).word(value).code("\n");
        }
        if let Some(cpus) = self.cpus() {
            let cpus = (cpus / self.spec.script.as_ref().map_or(1, |script| script.tasks() as usize)).max(1);
            text.code(&format!("export OMP_NUM_THREADS=${{OMP_NUM_THREADS-{cpus}}}\n"));
        }
        text.code("export PYTHONUNBUFFERED=${PYTHONUNBUFFERED-1}\n\n");
        if self.has_start_up() {
            text.code("gpudibs_record pid $$ && gpudibs_record status running")
                .or_fail("cannot write to the job's folder");
        }
        match &self.slurm_script {
            Some((script, copy)) => self.run_slurm_script(&mut text, script, copy),
            None => self.command(&mut text),
        }
        text.code(AFTER_COMMAND);
        text.0
    }

    fn activate(&self, text: &mut Text) {
        if let Some(setup) = &self.spec.setup {
            if setup
                .to_string()
                .split(|c: char| !c.is_alphanumeric())
                .any(|word| word == "module" || word == "ml")
            {
                text.code(FIND_MODULE);
            }
            text.code(WATCH_SETUP).code("eval ").word(&setup.0).code("\ntrap - ERR\nset +eu\n");
        }
        let Some(activation) = &self.spec.activation else {
            return;
        };
        match activation {
            Activation::Conda(name) => {
                text.code("gpudibs_text=$(")
                    .word(self.helper)
                    .code(&format!(" {CONDA_ACTIVATION} "))
                    .word(&name.0);
                if let Some(program) = self.conda {
                    text.code(" ").word(program);
                }
                text.code(" 2>&1) || gpudibs_fail \"$gpudibs_text\"\neval \"$gpudibs_text\"");
            }
            // The script of a venv that was moved still succeeds, and names the old place.
            Activation::Venv(script) => {
                text.code("unset VIRTUAL_ENV\n. ")
                    .word(&script.0)
                    .code("\n[ -x \"$VIRTUAL_ENV/bin/python\" ] && [ -n \"$VIRTUAL_ENV\" ]");
            }
        }
        text.or_fail(&format!("cannot activate the {activation}")).code("set +eu\n");
    }

    fn command(&self, text: &mut Text) {
        if let Command::Argv(words) = &self.spec.command
            && let Some(program) = words.first()
        {
            if program.as_bytes().contains(&b'/') {
                text.code("[ -e ").word(&program.0).code(" ]");
            } else {
                text.code("type -P -- ").word(&program.0).code(" >/dev/null");
            }
            text.code(" || gpudibs_fail ").word(format!("command not found: {program}")).code(" 127\n");
        }
        self.open_command(text).code(" --");
        if self.run.nodes().len() > 1 {
            text.code(ON_EACH_NODE).code(" ").word(self.helper).code(" ").code(NODE);
        }
        if self.spec.interactive {
            text.code(" ").word(self.helper).code(" ").code(TERMINAL);
        }
        match &self.spec.command {
            Command::Argv(words) => words.iter().fold(text, |text, word| text.code(" ").word(&word.0)),
            Command::Shell(line) => text.code(" \"$BASH\" -c -- ").word(shell_line(line)),
        }
        .code(")\n");
    }

    /// Up to the redirections that every command has.
    fn open_command<'t>(&self, text: &'t mut Text) -> &'t mut Text {
        let input = if self.spec.input.is_some() { " <&$gpudibs_input {gpudibs_input}<&-" } else { "" };
        text.code(BEFORE_COMMAND).code("(exec 2>&3 3>&-").code(input)
    }
}

/// What bash is given for a job's `--cmd`.
fn shell_line(line: &OsText) -> OsString {
    let check = if shell_text::has_pipeline_to_check(line.as_bytes()) { CHECK_PIPELINE } else { "" };
    [&line.0, OsStr::new(check)].join(OsStr::new(""))
}

/// Shell text, in which the user's bytes can only appear quoted.
struct Text(Vec<u8>);

impl Text {
    fn code(&mut self, code: &str) -> &mut Self {
        self.0.extend(code.as_bytes());
        self
    }

    fn word(&mut self, word: impl AsRef<OsStr>) -> &mut Self {
        self.0.extend(quote(word));
        self
    }

    fn or_fail(&mut self, why: &str) -> &mut Self {
        self.code(" || gpudibs_fail ").word(why).code("\n")
    }
}
