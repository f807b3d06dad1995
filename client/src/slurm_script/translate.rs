//! What each `#SBATCH` option means here: an option of `submit`, nothing, or a reason to refuse the script.

use std::collections::BTreeMap;

use gpudibs_jobs::SlurmScript;
use gpudibs_jobs::slurm_script::TaskArray;
use gpudibs_policy::InvalidValue;
use gpudibs_pool::hosts;
use gpudibs_slurm::options::{SlurmOption, gpus_in};

use super::directives::Directives;
use super::values;
use crate::failure::{Failure, Result};
use crate::faults::Faults;
use crate::option_file::{Setting, Settings, ValueKind};

/// The options that would change the job's result if they were passed over, each with what to do.
const REFUSED: [(&str, &str); 12] = [
    ("dependency", "use --after-ok or --after-any"),
    ("input", "use --stdin"),
    ("wrap", "use --cmd"),
    ("wait", "use `gpudibs run`"),
    ("test-only", "use --dry-run"),
    ("export-file", "use --env"),
    ("container", "start the container in the script"),
    ("nodefile", "use --host"),
    ("deadline", "use --time"),
    ("gpus-per-socket", "use --gpus-per-node"),
    ("ntasks-per-gpu", "use --ntasks-per-node"),
    ("clusters", "make a pool on that cluster"),
];
/// The options that are of no use in a Slurm pool either, since gpudibs calls `sbatch` in its own way.
const NEVER_PASSED_ON: [&str; 8] = [
    "requeue",
    "no-requeue",
    "comment",
    "parsable",
    "quiet",
    "verbose",
    "get-user-env",
    "kill-on-invalid-dep",
];

/// The options that Slurm has renamed, each with its present name.
const RENAMED: [(&str, &str); 2] = [("tasks-per-node", "ntasks-per-node"), ("workdir", "chdir")];

/// Where the script is to run.
pub enum Target<'a> {
    Slurm,
    /// With the names of the pool's hosts.
    Hosts(&'a [&'a str]),
}

#[derive(Default)]
pub struct Translation {
    pub settings: Settings,
    pub terms: SlurmScript,
    /// The indices of its array's tasks.
    pub indices: Vec<u32>,
    /// What has no meaning here, each with its line.
    pub ignored: Vec<(usize, String)>,
}

/// `label` is what to call the script.
pub fn translate(script: &str, label: &str, target: &Target) -> Result<Translation> {
    let Directives { options, out_of_place, faults } = Directives::of(script);
    let mut translator = Translator { unread: BTreeMap::new(), target, faults, done: Translation::default() };
    for (line, mut option) in options {
        if let Some((_, newer)) = RENAMED.into_iter().find(|(older, _)| *older == option.name) {
            option.name = newer.into();
        }
        translator.unread.insert(option.name.clone(), (line, option));
    }
    translator.read_shape();
    translator.read_plain_options();
    translator.read_array();
    translator.read_the_rest();

    let Translator { mut done, faults: mut found, .. } = translator;
    done.ignored
        .extend(out_of_place.into_iter().map(|line| (line, "an #SBATCH that Slurm too passes over".into())));
    done.ignored.sort();
    found.sort();
    let mut faults = Faults::default();
    for (line, why) in found {
        faults.add(Some(&format!("{label}, line {line}")), Failure::usage(why));
    }
    faults.into_result().map(|()| done)
}

struct Translator<'a> {
    /// By name, each with its line. Of two with one name, the later counts.
    unread: BTreeMap<String, (usize, SlurmOption)>,
    target: &'a Target<'a>,
    faults: Vec<(usize, String)>,
    done: Translation,
}

/// A value, and the line that it is from.
type Located<T> = (usize, T);

impl Translator<'_> {
    /// Takes an option out of those that are unread. A value that cannot be read is noted.
    fn take<T>(
        &mut self,
        name: &str,
        read: impl FnOnce(&str) -> Result<T, InvalidValue>,
    ) -> Option<Located<T>> {
        let (line, option) = self.unread.remove(name)?;
        let value = read(option.text()).map_err(|why| self.faults.push((line, format!("--{name}: {why}"))));
        Some((line, value.ok()?))
    }

    fn take_text(&mut self, name: &str) -> Option<Located<String>> {
        self.take(name, |text| Ok(text.to_owned()))
    }

    fn set(&mut self, option: &str, (line, value): Located<impl ToString>) {
        let empty = Setting { line, kind: ValueKind::Texts, values: Vec::new() };
        self.done.settings.entry(option.into()).or_insert(empty).values.push(value.to_string());
    }

    fn set_if_given(&mut self, option: &str, value: Option<Located<impl ToString>>) {
        if let Some(value) = value {
            self.set(option, value);
        }
    }

    /// The nodes, and the tasks, GPUs, processors and memory on each.
    fn read_shape(&mut self) {
        // Of a range of nodes, the least is enough.
        let nodes = self.take("nodes", |text| values::count(text.split('-').next().unwrap_or(text)));
        let (all_tasks, mut tasks) =
            (self.take("ntasks", values::count), self.take("ntasks-per-node", values::count));
        let implied = all_tasks.zip(tasks).map(|((line, all), (_, each))| (line, all.div_ceil(each)));
        let nodes = nodes.or(implied).filter(|(_, nodes)| *nodes > 1);
        self.set_if_given("nodes", nodes);
        let nodes = nodes.map_or(1, |(_, nodes)| nodes);
        tasks = all_tasks.and_then(|all| self.divide(all, nodes, "tasks")).or(tasks);
        self.done.terms.tasks_per_node = tasks.map(|(_, tasks)| tasks);
        let tasks = self.done.terms.tasks();

        let gpus = self.read_gpus(nodes, tasks);
        let for_each = |each: Option<Located<u64>>, count: u64| {
            each.map(|(line, each)| (line, each.saturating_mul(count)))
        };
        let mut take_count = |name| self.take(name, |text| values::count(text).map(u64::from));
        let cpus_per_task = take_count("cpus-per-task");
        let cpus =
            for_each(cpus_per_task, tasks.into()).or(for_each(take_count("cpus-per-gpu"), gpus.into()));
        self.done.terms.cpus_per_task = cpus_per_task.map(|(_, cpus)| cpus as u32);
        self.set_if_given("cpus", cpus.filter(|(_, cpus)| *cpus > 0));

        // `--mem=0` asks for all of a node's memory.
        let is_all =
            self.unread.get("mem").is_some_and(|(_, option)| values::megabytes(option.text()) == Ok(0));
        let memory = (!is_all).then(|| self.take("mem", values::megabytes)).flatten();
        let per_cpu = for_each(
            self.take("mem-per-cpu", values::megabytes),
            cpus.map_or(tasks.into(), |(_, cpus)| cpus),
        );
        let per_gpu = for_each(self.take("mem-per-gpu", values::megabytes), gpus.into());
        if let Some((line, mb @ 1..)) = memory.or(per_cpu).or(per_gpu) {
            self.set(
                "mem",
                (line, if mb % 1024 == 0 { format!("{}G", mb / 1024) } else { format!("{mb}M") }),
            );
        }
    }

    /// Returns how many each node has.
    fn read_gpus(&mut self, nodes: u32, tasks: u32) -> u32 {
        let mut found = None;
        for name in ["gpus-per-task", "gpus", "gpus-per-node", "gres"] {
            let Some((line, option)) = self.unread.remove(name) else { continue };
            let Some((model, count)) = gpus_in(&option) else {
                // Resources other than GPUs, such as a local disk, are the site's own.
                match name == "gres" && !option.text().contains("gpu") {
                    true => self.done.ignored.push((line, option.to_string())),
                    false => self.faults.push((line, format!("{option} is no count of GPUs"))),
                }
                continue;
            };
            let others =
                option.text().split(',').filter(|resource| name == "gres" && !resource.contains("gpu"));
            self.done.ignored.extend(others.map(|resource| (line, format!("--gres={resource}"))));
            let on_each = match name {
                "gpus" => self.divide((line, count), nodes, "GPUs"),
                "gpus-per-task" => {
                    self.done.terms.gpus_per_task = Some(count);
                    Some((line, count.saturating_mul(tasks)))
                }
                _ => Some((line, count)),
            };
            found = on_each.map(|count| (count, model.map(String::from)));
        }
        let Some(((line, count), model)) = found else { return 0 };
        self.set("gpus", (line, count));
        self.set_if_given("gpu-model", model.map(|model| (line, model)));
        count
    }

    fn divide(&mut self, (line, all): Located<u32>, nodes: u32, what: &str) -> Option<Located<u32>> {
        if !all.is_multiple_of(nodes) {
            self.faults.push((line, format!("{all} {what} do not divide among {nodes} nodes")));
        }
        all.is_multiple_of(nodes).then_some((line, all / nodes))
    }

    fn read_plain_options(&mut self) {
        let mut same =
            vec![("job-name", "name"), ("chdir", "workdir"), ("nodelist", "host"), ("hold", "hold")];
        if let Target::Slurm = self.target {
            same.extend([
                ("partition", "partition"),
                ("qos", "qos"),
                ("account", "account"),
                ("exclude", "exclude-host"),
            ]);
        }
        for (theirs, ours) in same {
            let value = self.take_text(theirs);
            self.set_if_given(ours, value);
        }
        if let Some((line, Some(seconds))) = self.take("time", values::seconds) {
            self.set(
                "time",
                (line, gpudibs_pool::duration::format_exactly(std::time::Duration::from_secs(seconds))),
            );
        }
        let signal = self.take("signal", |text| Ok(values::signal(text)));
        self.set_if_given("signal", signal);
        let begin = self.take("begin", |text| Ok(values::begin(text)));
        self.set_if_given("at", begin.filter(|(_, time)| time != "now"));
        self.done.terms.output = self.take_text("output").map(|(_, file)| file);
        self.done.terms.error = self.take_text("error").map(|(_, file)| file);
        self.done.terms.appends = self.take_text("open-mode").is_some_and(|(_, mode)| mode == "append");
        self.read_export();
        self.read_excluded_hosts();
    }

    fn read_export(&mut self) {
        let Some((line, list)) = self.take_text("export") else { return };
        let is = |word: &str, keyword| word.eq_ignore_ascii_case(keyword);
        if !list.split(',').any(|word| is(word, "all")) {
            self.set("clean-env", (line, ""));
        }
        for entry in
            list.split(',').filter(|word| !["all", "none", "nil", ""].iter().any(|keyword| is(word, keyword)))
        {
            self.set("env", (line, entry));
        }
    }

    /// A host of another cluster needs no excluding.
    fn read_excluded_hosts(&mut self) {
        let (Target::Hosts(known), Some((line, option))) = (self.target, self.unread.get("exclude")) else {
            return;
        };
        let (line, names) = (*line, hosts::expand_list(option.text()).unwrap_or_default());
        for name in names.iter().filter(|name| known.contains(&name.as_str())) {
            self.unread.remove("exclude");
            self.set("exclude-host", (line, name));
        }
    }

    fn read_array(&mut self) {
        let Some((line, values::Array { indices, step, throttle })) = self.take("array", values::array)
        else {
            return;
        };
        self.set_if_given("max-running", throttle.map(|most| (line, most)));
        self.done.terms.array = TaskArray::of(&indices, step);
        self.done.indices = indices;
    }

    /// Slurm gets what is left. On a lab's own hosts that has no meaning, as far as it is known.
    fn read_the_rest(&mut self) {
        for (name, (line, option)) in std::mem::take(&mut self.unread) {
            match (REFUSED.iter().find(|(refused, _)| *refused == name), self.target) {
                (Some((_, instead)), _) => self.faults.push((
                    line,
                    format!("gpudibs cannot honour {option}: take the line out, and {instead}"),
                )),
                (None, Target::Slurm) if !NEVER_PASSED_ON.contains(&name.as_str()) => {
                    self.set("sbatch-option", (line, option))
                }
                _ if option.is_known => self.done.ignored.push((line, option.to_string())),
                _ => self.faults.push((
                    line,
                    format!("{option} is unknown, and might change the result: take the line out"),
                )),
            }
        }
    }
}
