//! Resolves the settings that may name a local path.

use std::path::Path;

use glob::Pattern;

use super::Settings;
use ft_data::DataFiles;

impl Settings {
    /// Makes the model's and the data's relative paths start from `folder`, where such a file
    /// exists. Other values may be Hub ids, and are left unchanged.
    pub fn anchor_paths(&mut self, folder: &Path) {
        let Some(folder) = folder.to_str() else {
            return;
        };
        let anchor = |name: &mut String| {
            let relative = name.strip_prefix("./").unwrap_or(name);
            let (path, pattern) = (
                format!("{folder}/{relative}"),
                format!("{}/{relative}", Pattern::escape(folder)),
            );
            if name.is_empty() || Path::new(name).is_absolute() {
                return;
            }
            if Path::new(&path).exists() {
                *name = path;
            } else if glob::glob(&pattern).is_ok_and(|mut found| found.next().is_some()) {
                *name = pattern;
            }
        };
        let data = &mut self.data;
        anchor(&mut self.model_name_or_path);
        self.reward_model_name_or_path.iter_mut().for_each(anchor);
        let teachers = self.teacher_model_name_or_path.iter_mut();
        teachers.flat_map(|it| it.names_mut()).for_each(anchor);
        (data
            .dataset_name
            .iter_mut()
            .chain(&mut data.chat_template_path))
        .for_each(anchor);
        for entry in &mut data.datasets {
            anchor(&mut entry.path);
            // `data_dir` and `data_files` are local paths only if `path` is a format such as
            // `json`. Otherwise they are relative to the data set.
            if entry.path.contains('/') {
                continue;
            }
            match (&mut entry.data_dir, &mut entry.data_files) {
                (Some(folder), _) => anchor(folder),
                (_, Some(DataFiles::Train(files))) => files.iter_mut().for_each(anchor),
                (_, Some(DataFiles::BySplit(splits))) => {
                    splits.values_mut().flatten().for_each(anchor)
                }
                (None, None) => {}
            }
        }
    }
}
