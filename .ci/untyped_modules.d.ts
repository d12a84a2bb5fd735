// The modules that tsconfig.json excludes have no types. Their exports are `any`.
declare module "*.js";
