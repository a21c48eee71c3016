// node sandcastle.mjs chain|together COUNT PROMPT
import { claudeCode, run } from "@ai-hero/sandcastle";
import { noSandbox } from "@ai-hero/sandcastle/sandboxes/no-sandbox";

const [order, count, prompt] = process.argv.slice(2);

async function call(_, index) {
  const agent = claudeCode("scripted", { captureSessions: false });
  // Each call writes to the global git config, and calls at once fail on its lock unless each has its own.
  const env = order === "together" ? { GIT_CONFIG_GLOBAL: `${process.env.HOME}/gitconfig-${index}` } : {};
  const result = await run({ agent, sandbox: noSandbox({ env }), prompt, name: `call-${index}` });
  if (!result.stdout.includes("Done.")) throw new Error(`no answer: ${result.stdout}`);
}

if (order === "together") await Promise.all(Array.from({ length: Number(count) }, call));
else for (let index = 0; index < Number(count); index++) await call(null, index);
