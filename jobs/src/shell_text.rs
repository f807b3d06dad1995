//! Reading shell text well enough to find its programs and assignments, and finding such text among arguments.
//!
//! Nothing is run or expanded, and what bash would refuse is read somehow.

use std::ffi::{OsStr, OsString};
use std::ops::Range;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

const SHELLS: [&str; 13] =
    ["sh", "bash", "rbash", "dash", "ash", "zsh", "ksh", "mksh", "yash", "fish", "csh", "tcsh", "pwsh"];
/// Programs that give the value of their `-c` to a shell.
const WITH_COMMAND_OPTION: [&str; 5] = ["su", "runuser", "sg", "flock", "script"];
/// Programs that join their arguments, and give that to a shell.
const JOINING: [&str; 7] = ["ssh", "eval", "watch", "parallel", "pdsh", "clush", "tmux"];
/// Options whose value is shell text, each after its program.
const TEXT_OPTIONS: [(&str, &str); 10] = [
    ("sbatch", "--wrap"),
    ("env", "-S"),
    ("env", "--split-string"),
    ("nix-shell", "--run"),
    ("nix-shell", "--command"),
    ("fish", "--init-command"),
    ("gpudibs", "--cmd"),
    ("gpudibs", "--setup"),
    ("gpudibs", "--on-end"),
    ("gpudibs", "--on-batch-end"),
];

#[derive(Debug, PartialEq)]
pub struct Word {
    /// Where it stands in the text, quotes included.
    pub span: Range<usize>,
    /// Without its quotes and backslashes.
    pub value: OsString,
}

impl AsRef<OsStr> for Word {
    fn as_ref(&self) -> &OsStr {
        &self.value
    }
}

/// The words of each simple command, without redirections and comments.
pub fn commands(text: &[u8]) -> Vec<Vec<Word>> {
    let (mut commands, mut words, mut at, mut is_redirected) = (Vec::new(), Vec::new(), 0, false);
    while let Some(&byte) = text.get(at) {
        match byte {
            b'\\' if text.get(at + 1) == Some(&b'\n') => at += 2,
            b' ' | b'\t' => at += 1,
            b'&' | b'|' if is_redirected => at += 1,
            b'<' | b'>' => (at, is_redirected) = (at + 1, true),
            b'#' => at += text[at..].iter().take_while(|&&byte| byte != b'\n').count(),
            b';' | b'&' | b'|' | b'(' | b')' | b'`' | b'\n' => {
                commands.push(std::mem::take(&mut words));
                (at, is_redirected) = (at + 1, false);
            }
            _ => {
                let word = word_at(text, at);
                at = word.span.end;
                let is_descriptor = matches!(text.get(at), Some(b'<' | b'>'))
                    && word.value.as_bytes().iter().all(u8::is_ascii_digit);
                if !std::mem::take(&mut is_redirected) && !is_descriptor {
                    words.push(word);
                }
            }
        }
    }
    commands.push(words);
    commands.retain(|words| !words.is_empty());
    commands
}

fn word_at(text: &[u8], start: usize) -> Word {
    let (mut value, mut at, mut quote) = (Vec::new(), start, None);
    while let Some(&byte) = text.get(at) {
        match (quote, byte, text.get(at + 1)) {
            (None, b' ' | b'\t' | b'\n' | b';' | b'&' | b'|' | b'(' | b')' | b'<' | b'>' | b'`', _) => break,
            (None, b'\'' | b'"', _) => quote = Some(byte),
            (Some(open), _, _) if open == byte => quote = None,
            (None, b'\\', Some(&next))
            | (Some(b'"'), b'\\', Some(&next @ (b'"' | b'\\' | b'$' | b'`' | b'\n'))) => {
                value.extend((next != b'\n').then_some(next));
                at += 1;
            }
            _ => value.push(byte),
        }
        at += 1;
    }
    Word { span: start..at, value: OsString::from_vec(value) }
}

/// Whether the text has a pipeline whose failure it does not allow for, by `set +o pipefail` or by an `|| true`.
pub fn has_pipeline_to_check(text: &[u8]) -> bool {
    let commands = commands(text);
    let turns_off = |pair: &[Word]| pair[0].value.as_bytes().starts_with(b"+") && pair[1].value == "pipefail";
    let is_in_word = |at: &usize| commands.iter().flatten().any(|word| word.span.contains(at));
    let bars = Vec::from_iter((0..text.len()).filter(|&at| text[at] == b'|').filter(|at| !is_in_word(at)));
    let operators = Vec::from_iter(bars.chunk_by(|a, b| a + 1 == *b));
    let Some(last_pipe) = operators.iter().rposition(|bars| bars.len() == 1) else { return false };
    let fallback =
        operators.get(last_pipe + 1).and_then(|or| commands.iter().find(|words| words[0].span.start > or[0]));
    fallback.is_none_or(|words| words[0].value == "exit" || words[0].value == "false")
        && !commands.iter().any(|words| words.windows(2).any(turns_off))
}

/// The last part of a word that may name a program.
pub fn program_name(word: &OsStr) -> &str {
    Path::new(word).file_name().and_then(OsStr::to_str).unwrap_or_default()
}

pub fn is_shell(word: &OsStr) -> bool {
    SHELLS.contains(&program_name(word))
}

/// The positions of the arguments that some program among them hands to a shell, as in `nice bash -e -c TEXT`.
pub fn positions_in(words: &[impl AsRef<OsStr>]) -> Vec<usize> {
    let words: Vec<&OsStr> = words.iter().map(AsRef::as_ref).collect();
    let mut positions = Vec::new();
    for (at, word) in words.iter().enumerate() {
        let (name, rest) = (program_name(word), at + 1..words.len());
        // After a script, or as an option's value, such a word is hardly a program: `python main.py eval`.
        let is_program =
            || !words[..at].iter().any(|word| word.as_bytes().ends_with(b".py") || *word == "-m");
        if is_shell(word) {
            positions.extend(text_of_shell(&words, rest.clone()));
        } else if JOINING.contains(&name) && is_program() && (name != "eval" || at == 0) {
            positions.extend(rest.clone());
        } else if WITH_COMMAND_OPTION.contains(&name) && is_program() {
            positions.extend(rest.clone().filter_map(|at| command_option(&words, at)));
            positions.extend(rest.clone().filter(|_| name == "sg"));
        }
        for (_, option) in TEXT_OPTIONS.iter().filter(|(program, _)| *program == name) {
            positions.extend(rest.clone().filter_map(|at| value_of(&words, at, option)));
        }
    }
    positions.retain(|&at| at < words.len());
    positions.sort();
    positions.dedup();
    positions
}

/// A shell with `-c` among its options runs its first operand.
fn text_of_shell(words: &[&OsStr], mut rest: Range<usize>) -> Option<usize> {
    let mut runs_text = false;
    while let Some(at) = rest.next() {
        match words[at].as_bytes() {
            b"--" | b"-" => return runs_text.then_some(at + 1),
            b"--rcfile" | b"--init-file" => drop(rest.next()),
            b"--command" | b"-Command" => runs_text = true,
            word if word.starts_with(b"--command=") => return Some(at),
            [b'-', b'-', ..] => {}
            [b'-' | b'+', letters @ ..] if letters.iter().all(u8::is_ascii_alphabetic) => {
                runs_text |= letters.contains(&b'c');
                // Each `o` takes the name of an option, as in `-euo pipefail`.
                rest.start += letters.iter().filter(|letter| letter.eq_ignore_ascii_case(&b'o')).count();
            }
            // fish and su take the text in the same word as the option.
            [b'-', b'c', ..] => return Some(at),
            _ => return runs_text.then_some(at),
        }
    }
    None
}

fn command_option(words: &[&OsStr], at: usize) -> Option<usize> {
    match words[at].as_bytes() {
        [b'-', letters @ .., b'c'] if letters.iter().all(u8::is_ascii_alphabetic) => Some(at + 1),
        _ => ["-c", "--command", "--session-command"].iter().find_map(|option| value_of(words, at, option)),
    }
}

/// Where the option's value stands, if the word at that position is the option.
fn value_of(words: &[&OsStr], at: usize, option: &str) -> Option<usize> {
    match words[at].as_bytes().strip_prefix(option.as_bytes())? {
        [] => Some(at + 1),
        [first, ..] => (*first == b'=' || !option.starts_with("--")).then_some(at),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_falls_into_commands_and_words() {
        let text = "A='x y' python \"$HOME\"/t\\ 1.py >log 2>&1 | tee -a x # not; this\n(cd /p && \\\n ls)";
        let words = |words: Vec<Word>| {
            Vec::from_iter(words.iter().map(|word| word.value.display().to_string())).join("|")
        };
        assert_eq!(
            Vec::from_iter(commands(text.as_bytes()).into_iter().map(words)),
            ["A=x y|python|$HOME/t 1.py", "tee|-a|x", "cd|/p", "ls"]
        );
    }

    #[test]
    fn each_way_to_hand_text_to_a_shell_is_found() {
        for line in [
            "bash -c TEXT name",
            "bash -euo pipefail -c TEXT",
            "bash -c -o pipefail TEXT",
            "bash +o history -O extglob -lc TEXT",
            "/bin/sh -c -- TEXT",
            "bash --rcfile x --login -c TEXT",
            "env A=1 timeout 5 nice ksh -ec TEXT",
            "busybox sh -c TEXT",
            "fish --command=TEXT",
            "tcsh -fc TEXT",
            "conda run -n bash bash -c TEXT",
            "su ana -c TEXT",
            "flock lock -c TEXT",
            "script -qec TEXT log",
            "ssh TEXT",
            "watch TEXT",
            "env -S TEXT",
            "sbatch --wrap=TEXT",
            "gpudibs submit --cmd TEXT",
            "bash run.sh -c x",
            "python main.py eval x",
            "python -c x",
            "python t.py --mode parallel x",
            "lm-eval eval x",
        ] {
            let words = Vec::from_iter(line.split(' '));
            let expected = Vec::from_iter((0..words.len()).filter(|&at| words[at].contains("TEXT")));
            assert_eq!(positions_in(&words), expected, "{line}");
        }
    }
}
