//! Plans one model and data set under different settings and meshes, without loading weights.

use anyhow::Result;

use super::{lengths::Lengths, search::Plan, workload::Workload};
use crate::{
    config::Settings,
    load::{Loader, MemoryBudget, Model, Purpose, TeacherFiles},
    rewards::RewardModel,
};
use ft_graph::Mesh;
use ft_hub::ModelFiles;
use ft_runtime::backend::Backend;

/// The inputs of planning that stay fixed while settings and meshes are tried.
pub(super) struct Planner<'a> {
    pub files: &'a ModelFiles,
    pub teachers: &'a [TeacherFiles],
    pub reward_model: Option<&'a RewardModel>,
    pub backend: &'a dyn Backend,
    pub workload: &'a Workload,
    pub budget: MemoryBudget,
}

impl Planner<'_> {
    /// The model and its best plan for examples of at most `longest` tokens.
    pub fn plan(&self, settings: &Settings, mesh: Mesh, longest: usize) -> Result<(Model, Plan)> {
        let mut loader = Loader::without_memory_check(
            mesh,
            settings,
            self.files,
            Purpose::Training,
            self.backend,
        )?
        .with_teachers(self.teachers, self.backend)?;
        if let Some((tokenizer, additions)) = &self.workload.tokenizer {
            loader = loader.for_tokenizer(tokenizer, additions);
        }
        let model = loader
            .with_labels((self.workload.data.as_ref()).and_then(|data| data.labels.as_ref()))
            .with_images(
                self.workload.train_on_images(),
                self.workload.image_tokens.min(longest),
            )
            .model()?;
        let job = settings.for_whole_job(mesh.batch_group().size);
        let lengths = Lengths::new(&job, &model, [longest, self.workload.longest_row]);
        let reward_model = self.reward_model.map(|it| it.bytes(mesh, self.backend));
        let budget = self
            .budget
            .with_reward_model(reward_model.unwrap_or(Ok(0))?);
        let plan = budget.best(settings, &model, self.backend, lengths)?;
        Ok((model, plan))
    }

    pub fn fits(&self, plan: &Plan) -> bool {
        plan.memory.total() <= self.budget.limit(self.backend).bytes
    }
}
