//! The part of `launch.sh` that runs a job's `--script`.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::Path;

use gpudibs_jobs::{Command, SlurmScript};
use gpudibs_process::roles::{SCONTROL, SERVE_STEPS, SRUN};

use super::{FIND_MODULE, Script, Text};
use crate::slurm_script::{self, OutputFiles, ScriptCopy};

/// Copies a stream into a file too. It ends with its input and by no signal, so that the file is whole.
const TEE: &str = " >(trap '' HUP INT TERM USR1 USR2; exec tee -a -- ";

impl Script<'_> {
    pub(super) fn slurm_variables(&self) -> Vec<(String, OsString)> {
        let nodes = self.devices.ranks.as_ref().filter(|_| self.spec.needs.spans_hosts());
        let nodes = nodes.map_or(&[][..], |ranks| &ranks.addresses);
        let of =
            |(script, _): &(&SlurmScript, _)| slurm_script::variables(self.spec, script, self.run, nodes);
        self.slurm_script.as_ref().map(of).unwrap_or_default()
    }

    pub(super) fn run_slurm_script(&self, text: &mut Text, script: &SlurmScript, copy: &ScriptCopy) {
        if let Some(rank @ 1..) = self.devices.ranks.as_ref().map(|ranks| ranks.rank) {
            self.open_command(text).code(" -- ").word(self.helper).code(&format!(" {SERVE_STEPS} {rank})\n"));
            return;
        }
        text.code(FIND_MODULE);
        if self.run.slurm_job_id.is_none() {
            let folder = slurm_script::stand_ins(self.job_dir);
            text.code("export PATH=").word(&folder).code(":$PATH\n");
            for name in [SRUN, SCONTROL].into_iter().filter(|_| copy.has_login_shell()) {
                text.code(&format!("{name}() {{ "))
                    .word(folder.join(name))
                    .code(&format!(" \"$@\"; }}; export -f {name}\n"));
            }
        }
        let own = self.slurm_variables();
        let variable = |name: &str| {
            let value = own.iter().find(|(known, _)| known == name).map(|(_, value)| value.clone());
            value.or_else(|| std::env::var_os(name))?.into_string().ok()
        };
        let OutputFiles { stdout, stderr, to_empty } = OutputFiles::of(self.spec, script, variable);
        for file in BTreeSet::from_iter(stdout.iter().chain(&stderr)) {
            let folder = Path::new(".").join(file).parent().map(Path::to_owned).unwrap_or_default();
            text.code("mkdir -p ").word(folder).code(if to_empty.contains(file) {
                " && : >|"
            } else {
                " && : >>"
            });
            text.word(file).or_fail(&format!("cannot write {file}"));
        }
        self.open_command(text);
        for (file, from, to) in [(stdout, " >", ""), (stderr, " 2>", " >&2")] {
            if let Some(file) = file {
                text.code(from).code(TEE).word(file).code(to).code(")");
            }
        }
        let arguments = if let Command::Argv(words) = &self.spec.command { &words[1..] } else { &[] };
        let words = copy.command(self.job_dir).into_iter().chain(arguments.iter().map(|word| word.0.clone()));
        words.fold(text.code(" --"), |text, word| text.code(" ").word(word)).code(")\n");
    }
}
