//! The columns of Alibaba's GPU cluster trace.

use std::collections::HashSet;

use anyhow::ensure;
use tessera_allocator::pod::Resources;
use tessera_api::config::quoted;
use tessera_api::gpunode::MAX_GPUS;

use super::table::{Column, Row, Table};
use crate::output::count;

const MAX_AMOUNT: u64 = 1 << 31;

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub name: String,
    pub resources: Resources,
    pub gpus: u32,
    /// In upper case, like a pod's models.
    pub model: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Pod {
    pub name: String,
    pub resources: Resources,
    pub gpus: u32,
    /// Thousandths of each GPU.
    pub milli: u32,
    /// The models that it accepts. Empty for any.
    pub models: Vec<String>,
}

impl Pod {
    pub fn total_milli(&self) -> u64 {
        u64::from(self.gpus * self.milli)
    }
}

fn resources(row: &Row, cpu: Column, memory: Column, pods: i64) -> anyhow::Result<Resources> {
    Ok(Resources {
        cpu_millis: row.number(cpu, MAX_AMOUNT)? as i64,
        memory_bytes: (row.number(memory, MAX_AMOUNT)? << 20) as i64,
        pods,
    })
}

fn name(row: &Row, column: Column) -> anyhow::Result<String> {
    match row.text(column).to_lowercase().trim_end_matches(':') {
        "" => Err(row.error(column, "is empty; give it a name")),
        "total" | "totals" | "grand total" | "sum" => {
            Err(row.error(column, "looks like a row of totals; remove the row"))
        }
        _ => Ok(row.text(column).into()),
    }
}

pub fn nodes(table: &Table) -> anyhow::Result<Vec<Node>> {
    let name_column = table.column(&["sn", "name", "node"])?;
    let gpu = table.column(&["gpu", "gpus"])?;
    let cpu = table.column(&["cpu_milli"])?;
    let memory = table.column(&["memory_mib"])?;
    let model = table.optional(&["model"])?;
    let mut names = HashSet::new();
    let mut nodes = Vec::new();
    for row in table.rows() {
        let name = name(&row, name_column)?;
        let is_new = names.insert(name.clone());
        ensure!(is_new, row.error(name_column, "is the name of an earlier node too; rename one"));
        nodes.push(Node {
            name,
            resources: resources(&row, cpu, memory, i64::MAX)?,
            gpus: row.number(gpu, MAX_GPUS as u64)? as u32,
            model: model.map(|model| row.text(model).to_uppercase()).unwrap_or_default(),
        });
    }
    ensure!(nodes.iter().any(|node| node.gpus > 0), "no node has a GPU; add one");
    Ok(nodes)
}

pub fn pods(table: &Table) -> anyhow::Result<Vec<Pod>> {
    let name_column = table.column(&["name", "pod"])?;
    let count = table.column(&["num_gpu"])?;
    let share = table.column(&["gpu_milli"])?;
    let cpu = table.column(&["cpu_milli"])?;
    let memory = table.column(&["memory_mib"])?;
    let spec = table.optional(&["gpu_spec"])?;
    let pod = |row: Row| {
        let gpus = row.number(count, 1024)? as u32;
        let milli = if gpus == 0 && row.text(share).is_empty() { 0 } else { row.number(share, 1000)? as u32 };
        match (gpus, milli) {
            (0, 1..) => return Err(row.error(share, "needs a GPU; set num_gpu to 1, or this to 0")),
            (1.., 0) => return Err(row.error(share, "is no part of a GPU; use 1 to 1000, or set num_gpu to 0")),
            (2.., ..1000) => {
                return Err(row.error(share, "is a share, and those are of one GPU; use 1000, or set num_gpu to 1"));
            }
            _ => {}
        }
        let listed = spec.map(|spec| row.text(spec).to_uppercase()).unwrap_or_default();
        // pandas writes an empty cell as nan.
        let mut models: Vec<String> =
            listed.split('|').map(str::trim).filter(|model| !["", "NAN"].contains(model)).map(String::from).collect();
        models.sort();
        models.dedup();
        ensure!(
            listed.len() <= 1024,
            row.error(spec.unwrap_or(name_column), "is longer than 1024 bytes; list fewer models")
        );
        Ok(Pod { name: name(&row, name_column)?, resources: resources(&row, cpu, memory, 1)?, gpus, milli, models })
    };
    table.rows().map(pod).collect()
}

/// The warning for pods that stay unplaced however empty the nodes are, because none has a model that they accept.
pub fn unknown_models(nodes: &[Node], pods: &[Pod]) -> Option<String> {
    let known = HashSet::<&String>::from_iter(nodes.iter().map(|node| &node.model));
    let mut unplaceable = pods
        .iter()
        .filter(|pod| pod.gpus > 0 && !pod.models.is_empty() && pod.models.iter().all(|model| !known.contains(model)));
    let first = unplaceable.next()?;
    Some(format!(
        "no node has a model in the gpu_spec of {}, such as {} of pod {}; check the nodes' column model, and join a pod's \
         models with |",
        count(1 + unplaceable.count(), "pod"),
        quoted(&first.models.join("|")),
        quoted(&first.name)
    ))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::table::parse;
    use super::*;

    const CLEAN: &str =
        "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\na,4000,1024,1,460,T4|V100\nb,1000,0,0,0,\n";

    fn read(text: &str) -> Result<Vec<Pod>, String> {
        parse(text).and_then(|table| pods(&table)).map_err(|error| error.to_string())
    }

    #[test]
    fn files_as_people_save_them_read_like_clean_ones() {
        let clean = read(CLEAN).unwrap();
        assert_eq!((clean[0].milli, &clean[0].models[..]), (460, &["T4".to_owned(), "V100".into()][..]));
        for text in [
            CLEAN.replace('\n', "\r\n"),
            CLEAN.replace(',', ";"),
            CLEAN.replace(',', " \t"),
            CLEAN.replace("cpu_milli", "CPU Milli").replace("T4|V100", "v100 | t4").replace("4000", "4000.0"),
            format!("Pods of March\n\n{}\n,,,\n", CLEAN.replace("\nb", "\n\nb")),
        ] {
            assert_eq!(read(&text), Ok(clean.clone()), "{text}");
        }
    }

    #[test]
    fn a_bad_row_is_named_by_line_and_column() {
        for (text, expected) in [
            (CLEAN.replace("\nb,1000", "\n\nb,lots"), "line 4, column 2 (cpu_milli): \"lots\" is not allowed"),
            (CLEAN.replace("460", "1.000"), "line 2, column 5 (gpu_milli): \"1.000\" is not allowed"),
            (CLEAN.replace(",1,460", ",2,460"), "line 2, column 5 (gpu_milli): \"460\" is a share"),
            (CLEAN.replace("4000", "4,000"), "line 2, column 7: more cells"),
            (CLEAN.replace("\nb,", "\nTotal,"), "line 3, column 1 (name): \"Total\" looks like a row of totals"),
            (CLEAN.replace("T4|", "\"T4|"), "line 2, column 6: the quote takes in"),
            (CLEAN.replace("num_gpu", "gpus"), "the header has no column num_gpu"),
        ] {
            let message = read(&text).unwrap_err();
            assert!(message.starts_with(expected), "{message}");
        }
    }

    #[test]
    fn a_model_that_no_node_has_is_named() {
        let nodes = nodes(&parse("sn,cpu_milli,memory_mib,gpu,model\nn,1,1,1,t4").unwrap()).unwrap();
        assert_eq!(unknown_models(&nodes, &read(CLEAN).unwrap()), None);
        let warning = unknown_models(&nodes, &read(&CLEAN.replace('|', ";")).unwrap()).unwrap();
        assert!(warning.contains("of 1 pod, such as \"T4;V100\""), "{warning}");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]
        #[test]
        fn any_rows_are_read_within_limits_or_refused_by_line(rows in "([a-b0-9\",;.|-]{0,4}[,\n]){0,20}") {
            match read(&format!("{CLEAN}{rows}")) {
                Ok(pods) => prop_assert!(pods.len() >= 2 && pods.iter().all(|pod| pod.milli <= 1000)),
                Err(message) => prop_assert!(message.starts_with("line "), "{message}"),
            }
        }
    }
}
