//! A job's standard input, and the commands that would run it as their program.

use std::ffi::OsString;
use std::sync::Arc;

use gpudibs_jobs::{frozen, shell_text};

use crate::failure::{Failure, Result};

const INTERPRETERS: [&str; 9] = ["python", "pypy", "ipython", "perl", "ruby", "node", "julia", "lua", "R"];
/// Words that may stand before the interpreter.
const WRAPPERS: [&str; 15] = [
    "env",
    "nice",
    "nohup",
    "time",
    "timeout",
    "stdbuf",
    "taskset",
    "numactl",
    "exec",
    "uv",
    "poetry",
    "pixi",
    "conda",
    "mamba",
    "micromamba",
];
/// Long options with which an interpreter still runs its input.
const QUIET_OPTIONS: [&str; 8] =
    ["--login", "--norc", "--noprofile", "--vanilla", "--no-save", "--slave", "--no-echo", "--quiet"];

#[derive(Clone, Default)]
pub enum JobInput {
    #[default]
    Empty,
    Given(Arc<[u8]>),
    /// Something has been piped to the command, and is not handed on.
    Withheld,
}

impl JobInput {
    pub const MOST_BYTES: usize = 8 << 20;

    pub fn given(bytes: Vec<u8>) -> Result<JobInput> {
        if bytes.len() > JobInput::MOST_BYTES {
            return Err(Failure::usage("standard input is larger than 8 MB")
                .hint("put it into a file, and read that, as in --cmd 'PROGRAM <FILE'"));
        }
        Ok(JobInput::Given(bytes.into()))
    }
}

/// Whether these words start a shell or an interpreter that takes its program from standard input.
pub fn is_bare_interpreter(words: &[OsString]) -> bool {
    let is_interpreter = |word: &OsString| {
        let name = shell_text::program_name(word).trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
        shell_text::is_shell(word) || INTERPRETERS.contains(&name)
    };
    let mut words = words.iter().skip_while(|word| word.as_encoded_bytes().contains(&b'=')).peekable();
    if words.next_if(|word| WRAPPERS.contains(&shell_text::program_name(word))).is_some() {
        // The wrapper's own options, but no script and no other command of a package manager.
        let is_of_wrapper = |word: &&OsString| {
            !is_interpreter(word)
                && !frozen::is_source(word.as_ref())
                && !["install", "add", "which", "list", "remove"].iter().any(|verb| *word == verb)
        };
        while words.next_if(is_of_wrapper).is_some() {}
    }
    let Some(program) = words.next().filter(|word| is_interpreter(word)) else { return false };
    let is_shell = shell_text::is_shell(program);
    // Any other letter may name a program, or ask for the version.
    let harmless = if is_shell { "aeflnosuvx" } else { "bqsuwBIOS" };
    while let Some(word) = words.next().map(|word| word.to_string_lossy()) {
        match word.strip_prefix('-') {
            _ if word == "-" || word == "/dev/stdin" => return true,
            _ if QUIET_OPTIONS.contains(&&*word) => {}
            Some(letters) if letters.chars().all(|letter| harmless.contains(letter)) => {
                if is_shell && letters.contains('s') {
                    return true;
                } else if letters.contains('o') {
                    words.next();
                }
            }
            _ => return false,
        }
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interpreter_is_bare_unless_it_is_given_something_else_to_do() {
        let is_bare = |line: &&str| is_bare_interpreter(&Vec::from_iter(line.split(' ').map(OsString::from)));
        let bare = [
            "bash",
            "sh -s a b",
            "bash -euo pipefail",
            "/usr/bin/python3.12 -u - x",
            "env A=1 uv run python",
            "R --no-save",
            "timeout 60 python -",
        ];
        assert_eq!(bare.iter().find(|line| !is_bare(line)), None);
        let others = [
            "bash -c true",
            "bash -e run.sh",
            "python -V",
            "python --version",
            "python -m pip",
            "wc -l",
            "env",
            "which python",
            "conda install python",
            "uv run t.py python",
        ];
        assert_eq!(others.into_iter().find(is_bare), None);
    }
}
