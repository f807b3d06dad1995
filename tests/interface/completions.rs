//! Completion, by pressing tab in real shells.

use crate::harness::*;

fn completes_in(shell: &str, start_up: &str) {
    let lab = Lab::new(&[("gpu01", &[24]), ("bigbox", &[24])]);
    let id = lab.hold("--name training --batch nightly");
    let hex = &id[id.len() - 8..];
    let terminal = lab.terminal(120, 40);
    terminal.enter(shell);
    terminal.enter(&format!("{start_up}; echo loaded-$LAB"));
    terminal.shows("loaded-/");
    for (typed, completed) in [
        ("clean-l", "clean-locks"),
        ("submit --min-f", "submit --min-free-mem-gb"),
        ("logs -f tr", "logs -f training"),
        (&format!("cancel {}", &hex[..4]), &format!("cancel {hex}")),
        ("submit --host bi", "submit --host bigbox"),
        ("gpus --host gpu01,b", "gpus --host gpu01,bigbox"),
        ("ls --batch n", "ls --batch nightly"),
    ] {
        // With the end of the line, which fish's grey suggestion would not be followed by.
        terminal.tmux(["send-keys", "-l", &format!("gpudibs {typed}\tEND")]);
        terminal.until(completed, |screen| {
            screen.replace(" END", "END").contains(&format!("gpudibs {completed}END"))
        });
        terminal.press("C-u");
    }
}

#[test]
fn in_bash() {
    completes_in("bash --norc", "source <(gpudibs completions bash)");
}

#[test]
fn in_zsh() {
    completes_in("zsh -f", "autoload compinit; compinit -uD; source <(gpudibs completions zsh)");
}

#[test]
fn in_zsh_from_its_fpath() {
    completes_in("zsh -f", "gpudibs completions zsh >_gpudibs; fpath+=$PWD; autoload compinit; compinit -uD");
}

#[test]
fn in_fish() {
    completes_in("fish --no-config", "gpudibs completions fish | source");
}

#[test]
fn the_pool_is_the_lines_own_and_none_is_made() {
    let lab = Lab::with_one_gpu();
    let offers = |words: &str| {
        let mut command = lab.command(&format!("-- gpudibs {words} ''"));
        command.env("GPUDIBS_COMPLETE", "fish").env_remove("GPUDIBS_POOL").run().ok()
    };
    assert_eq!(offers("submit --pool ../pool --host").stdout, "a\n");
    let without = offers("submit --host");
    assert_eq!((without.stdout + &without.stderr, lab.names_in("home")), (String::new(), vec![]));
}
