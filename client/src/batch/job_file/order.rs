//! From a file's sections to its jobs, each after those that it depends on.

use std::collections::HashMap;
use std::rc::Rc;

use super::section::Section;
use crate::batch::lints;
use crate::batch::planned::PlannedJob;
use crate::failure::Failure;
use crate::job::describe_params;
use crate::option_file::Reader;
use crate::sweep::{self, MOST_JOBS};

impl Reader<'_> {
    pub(super) fn planned(&mut self, sections: &[Section], broken: &[String]) -> Vec<PlannedJob> {
        let (mut planned, mut known): (Vec<PlannedJob>, HashMap<String, Rc<str>>) = Default::default();
        let mut made: HashMap<&str, Vec<usize>> = HashMap::new();
        for section in self.in_order(sections, broken) {
            let points = sweep::points(
                &section.request.sweep,
                self.faults,
                Some(&section.origin),
                MOST_JOBS - planned.len(),
            );
            self.faults.note(Some(&section.origin), lints::check(&section.request, &points));
            lints::warnings(&section.request, &points)
                .iter()
                .for_each(|warning| self.faults.warn(format!("{}: {warning}", section.origin)));
            let jobs_of = |(name, _, must_complete): &(String, usize, bool)| {
                made.get(name.as_str())
                    .into_iter()
                    .flatten()
                    .map(|&at| (at, *must_complete))
                    .collect::<Vec<_>>()
            };
            let after: Rc<[_]> = section.after.iter().flat_map(jobs_of).collect();
            let entry: Rc<str> = section.name.as_str().into();
            for point in points {
                let mut sorted = point.clone();
                sorted.sort();
                let name = format!("{} {}", section.name, describe_params(&sorted)).trim_end().to_owned();
                if let Some(first) = known.insert(name.clone(), section.origin.clone()) {
                    self.faults.add(Some(&section.origin), repeated(&name, &first));
                    continue;
                }
                made.entry(&section.name).or_default().push(planned.len());
                let identity = Some((name, section.fingerprint.clone()));
                planned.push(PlannedJob {
                    request: section.request.clone(),
                    point,
                    origin: Some(section.origin.clone()),
                    after: after.clone(),
                    identity,
                    entry: Some(entry.clone()),
                });
            }
        }
        planned
    }

    /// In the file's order, except that each comes after those that it depends on.
    fn in_order<'s>(&mut self, sections: &'s [Section], broken: &[String]) -> Vec<&'s Section> {
        let mut by_name = HashMap::new();
        for (at, Section { name, origin, .. }) in sections.iter().enumerate() {
            let first = *by_name.entry(name.as_str()).or_insert(at);
            if first != at {
                self.faults.add(Some(origin), repeated(name, &sections[first].origin));
            }
        }
        let (mut ordered, mut is_seen, mut is_done) =
            (Vec::new(), vec![false; sections.len()], vec![false; sections.len()]);
        for first in 0..sections.len() {
            // Each section on the way, with how many of its dependencies have been followed.
            let mut path =
                if std::mem::replace(&mut is_seen[first], true) { vec![] } else { vec![(first, 0)] };
            while let Some((at, followed)) = path.pop() {
                let Some((name, line, _)) = sections[at].after.get(followed) else {
                    is_done[at] = true;
                    ordered.push(&sections[at]);
                    continue;
                };
                path.push((at, followed + 1));
                match by_name.get(name.as_str()) {
                    None if broken.contains(name) => {}
                    None => self.fault(*line, format!("no job in the file is named `{name}`")),
                    Some(&next) if !std::mem::replace(&mut is_seen[next], true) => path.push((next, 0)),
                    Some(&next) if is_done[next] => {}
                    Some(&next) => {
                        let circle = path
                            .iter()
                            .skip_while(|(at, _)| *at != next)
                            .map(|(at, _)| sections[*at].name.as_str());
                        self.fault(
                            *line,
                            format!(
                                "these jobs wait for each other in a cycle: {} → {name}",
                                circle.collect::<Vec<_>>().join(" → ")
                            ),
                        );
                    }
                }
            }
        }
        ordered
    }
}

fn repeated(name: &str, first: &str) -> Failure {
    Failure::usage(format!("the name `{name}` is repeated; it is first at {first}"))
}
